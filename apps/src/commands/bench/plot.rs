//! Sweeps as SVG plots, with a logarithmic value axis.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::results::{Results, Sweep};

const PANEL: (u32, u32) = (560, 380);
const FONT: &str = "sans-serif";
/// The axes are whole numbers, which take ticks of our choosing: this many to a unit.
const GRID: f64 = 1000.0;
/// The stacks, as opposed to SDP's forced paths.
const STACKS: [&str; 5] = ["SDP", "TCP", "UCX", "rsockets", "raw verbs"];

/// Told apart with any colour vision, and the same for a series in every plot.
fn colour(series: &str) -> RGBColor {
    match series {
        "SDP" => RGBColor(0, 84, 166),
        "TCP" => RGBColor(70, 70, 70),
        "UCX" => RGBColor(213, 94, 0),
        "rsockets" => RGBColor(136, 34, 85),
        "raw verbs" => RGBColor(120, 120, 20),
        "bcopy" => RGBColor(86, 180, 233),
        "bzcopy" => RGBColor(204, 121, 167),
        "read-zcopy" => RGBColor(0, 158, 115),
        _ => RGBColor(230, 175, 0),
    }
}

pub fn sweep(sweep: &Sweep) -> Result<String> {
    picture(std::slice::from_ref(sweep), None)
}

/// Round trip and throughput side by side, without the forced paths, and with the fabric named.
pub fn overview(results: &Results) -> Result<Option<String>> {
    let mut sweeps = results.sweeps.clone();
    sweeps.retain(|sweep| ["latency", "throughput"].contains(&sweep.name));
    for sweep in &mut sweeps {
        sweep.series.retain(|series| STACKS.contains(&series.name.as_str()));
    }
    let (fabric, processor) = (&results.fabric, &results.machine["processor"]);
    let caption = format!("{fabric}; {processor}; medians of {} round(s)", results.rounds);
    (!sweeps.is_empty()).then(|| picture(&sweeps, Some(&caption))).transpose()
}

fn picture(sweeps: &[Sweep], caption: Option<&str>) -> Result<String> {
    let mut svg = String::new();
    let size = (PANEL.0 * sweeps.len() as u32, PANEL.1 + if caption.is_some() { 24 } else { 0 });
    {
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        let (panels, footer) = root.split_vertically(PANEL.1);
        for (panel, sweep) in panels.split_evenly((1, sweeps.len())).iter().zip(sweeps) {
            draw(panel, sweep)?;
        }
        if let Some(caption) = caption {
            footer.draw_text(caption, &(FONT, 15).into_font().color(&colour("TCP")), (14, 2))?;
        }
        root.present()?;
    }
    Ok(svg)
}

fn draw(panel: &DrawingArea<SVGBackend, Shift>, sweep: &Sweep) -> Result<()> {
    let x = |place: f64| (place * GRID).round() as i32;
    let y = |value: f64| (value.max(1e-3).log10() * GRID).round() as i32;
    let figures = || {
        sweep.series.iter().flat_map(|series| &series.points).flatten().map(|point| &point.figure)
    };
    let lowest = figures().map(|figure| figure.lower_quartile).fold(f64::MAX, f64::min);
    let highest = figures().map(|figure| figure.upper_quartile).fold(0.0, f64::max);
    let ticks = ticks(lowest, highest);
    let places: Vec<_> = sweep.places.iter().map(|&place| x(place)).collect();
    let (left, right) = (places[0], places[places.len() - 1]);
    let pad = ((right - left) / 25).max(100);
    let direction = if sweep.metric.higher_is_better() { "higher" } else { "lower" };

    let (top, body) = panel.split_vertically(if sweep.series.len() > 5 { 74 } else { 56 });
    top.draw_text(
        &format!("{} ({direction} is better)", sweep.title),
        &(FONT, 19).into(),
        (14, 10),
    )?;
    for (index, series) in (0..).zip(&sweep.series) {
        let (at, row) = (14 + index % 5 * 106, 44 + index / 5 * 18);
        top.draw(&PathElement::new([(at, row), (at + 18, row)], stroke(&series.name)))?;
        top.draw_text(&series.name, &(FONT, 15).into(), (at + 23, row - 5))?;
    }
    let mut chart = ChartBuilder::on(&body)
        .margin(8)
        .margin_right(20)
        .x_label_area_size(42)
        .y_label_area_size(76)
        .build_cartesian_2d(
            (left - pad..right + pad).with_key_points(labelled(&places)),
            (y(ticks[0])..y(ticks[ticks.len() - 1]))
                .with_key_points(ticks.iter().map(|&tick| y(tick)).collect()),
        )?;
    let step_label = |at: &i32| {
        places
            .iter()
            .position(|place| place == at)
            .map(|step| sweep.steps[step].replace("iB", "").replace(' ', ""))
            .unwrap_or_default()
    };
    let value_label = |at: &i32| {
        let tick = ticks.iter().find(|&&tick| y(tick) == *at);
        tick.map(|&tick| sweep.metric.show(tick).replace(".00 ", " ").replace(".0 ", " "))
            .unwrap_or_default()
    };
    chart
        .configure_mesh()
        .bold_line_style(BLACK.mix(0.1))
        .axis_style(BLACK.mix(0.4))
        .label_style((FONT, 15))
        .x_desc(sweep.axis)
        .x_label_formatter(&step_label)
        .y_label_formatter(&value_label)
        .draw()?;
    // Drawn backwards, so that SDP is on top.
    for series in sweep.series.iter().rev() {
        let style = stroke(&series.name);
        let points = || {
            places
                .iter()
                .zip(&series.points)
                .filter_map(|(&x, point)| Some((x, &point.as_ref()?.figure)))
        };
        chart.draw_series(LineSeries::new(
            points().map(|(x, figure)| (x, y(figure.median))),
            style,
        ))?;
        chart.draw_series(points().map(|(x, figure)| {
            let [low, median, high] =
                [figure.lower_quartile, figure.median, figure.upper_quartile].map(y);
            ErrorBar::new_vertical(x, low, median, high, style.stroke_width(1).filled(), 6)
        }))?;
    }
    Ok(())
}

fn stroke(series: &str) -> ShapeStyle {
    colour(series).stroke_width(if STACKS.contains(&series) { 2 } else { 1 })
}

/// The places that are far enough apart for their labels.
fn labelled(places: &[i32]) -> Vec<i32> {
    let room = (places[places.len() - 1] - places[0]) / 12;
    let mut kept = places.to_vec();
    kept.dedup_by(|next, last| *next - *last < room);
    kept
}

/// Round values that enclose the range: powers of ten, with 2 and 5 between them if it is narrow.
fn ticks(lowest: f64, highest: f64) -> Vec<f64> {
    let multiples: &[f64] = if highest / lowest > 300.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all: Vec<_> = (-3..15)
        .flat_map(|power| multiples.iter().map(move |multiple| multiple * 10f64.powi(power)))
        .collect();
    let first = all.iter().rposition(|&tick| tick < lowest).unwrap_or(0);
    let last = all.iter().position(|&tick| tick > highest).unwrap_or(all.len() - 1);
    all[first.min(last)..=last].to_vec()
}
