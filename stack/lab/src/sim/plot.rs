//! A sweep as an SVG plot.

use std::io;

use plotters::prelude::*;

use super::{Metric, Report};

const FONT: &str = "sans-serif";
const WIDTH: u32 = 900;
const CHART_HEIGHT: u32 = 420;
const LEGEND_ROW: i32 = 20;

/// They stay apart with any colour vision.
const COLOURS: [(u8, u8, u8); 7] = [
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
    (60, 60, 60),
];

/// The place of `value` in `known`, to which it is added if it is new.
fn place(known: &mut Vec<String>, value: String) -> usize {
    known.iter().position(|other| *other == value).unwrap_or_else(|| {
        known.push(value);
        known.len() - 1
    })
}

impl Report {
    /// Draws one figure against the last setting, whose values are spaced evenly. A stall has no point.
    pub fn plot(&self, metric: Metric) -> io::Result<String> {
        let mut svg = String::new();
        self.draw(metric, &mut svg).map_err(io::Error::other)?;
        Ok(svg)
    }

    fn draw(
        &self,
        metric: Metric,
        svg: &mut String,
    ) -> Result<(), DrawingAreaErrorKind<io::Error>> {
        let (mut names, mut steps, mut points) = (Vec::new(), Vec::new(), Vec::new());
        for (values, outcome) in &self.rows {
            let (step, others) = values
                .split_last()
                .map_or((String::new(), &[][..]), |(step, others)| (step.clone(), others));
            let varies =
                |&index: &usize| self.rows.iter().any(|(row, _)| row[index] != others[index]);
            let name: Vec<_> = (0..others.len())
                .filter(varies)
                .map(|index| format!("{} {}", self.settings[index], others[index]))
                .collect();
            points.push((
                place(&mut names, name.join(", ")),
                (place(&mut steps, step) as i32, outcome.measure(metric)),
            ));
        }
        let top = points.iter().map(|(_, (_, y))| *y).fold(1e-9, f64::max) * 1.05;
        let heading_height = 36 + LEGEND_ROW * names.len().div_ceil(2) as i32;
        let root = SVGBackend::with_string(svg, (WIDTH, CHART_HEIGHT + heading_height as u32))
            .into_drawing_area();
        root.fill(&WHITE)?;
        let (heading, body) = root.split_vertically(heading_height);
        heading.draw_text(&format!("SIMULATED: {}", self.title), &(FONT, 16).into(), (14, 10))?;
        let mut chart = ChartBuilder::on(&body)
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d((0..steps.len().max(2) as i32 - 1).into_segmented(), 0.0..top)?;
        let step_label = |at: &SegmentValue<i32>| match at {
            SegmentValue::CenterOf(index) => {
                steps.get(*index as usize).cloned().unwrap_or_default()
            }
            _ => String::new(),
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 15));
        mesh.x_labels(16)
            .x_label_formatter(&step_label)
            .x_desc(self.settings.last().map_or("", String::as_str));
        mesh.y_desc(metric.title()).draw()?;
        for (index, name) in names.iter().enumerate() {
            let (red, green, blue) = COLOURS[index % COLOURS.len()];
            let style = RGBColor(red, green, blue)
                .filled()
                .stroke_width(2 + 2 * (index / COLOURS.len()) as u32);
            let line = points
                .iter()
                .filter(|(series, (_, y))| *series == index && y.is_finite())
                .map(|&(_, (x, y))| (SegmentValue::CenterOf(x), y));
            chart.draw_series(LineSeries::new(line, style).point_size(3))?;
            if !name.is_empty() {
                let (x, y) = (88 + index as i32 % 2 * 400, 44 + index as i32 / 2 * LEGEND_ROW);
                heading.draw(&PathElement::new([(x, y), (x + 20, y)], style))?;
                heading.draw_text(name, &(FONT, 15).into(), (x + 26, y - 6))?;
            }
        }
        root.present()
    }
}
