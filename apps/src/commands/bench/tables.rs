//! The results as rows of text, for the terminal and the HTML report, and as CSV.

use std::io::Write;

use anyhow::Result;
use tabwriter::TabWriter;

use super::metric::{Figure, Metric};
use super::parts::Target;
use super::results::{Change, Ratio, Results, Sweep};
use crate::program::printable;
use crate::units::three_digits;

pub struct Table {
    pub title: String,
    /// The first is the heading.
    pub rows: Vec<Vec<String>>,
}

fn cell(metric: Metric, figure: &Figure) -> String {
    metric.show(figure.median) + &figure.spread()
}

fn ratio_cell(figure: &Figure) -> String {
    format!("{} x{}", three_digits(figure.median), figure.spread())
}

impl Table {
    pub fn new(title: &str, heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Self {
        let heading = heading.iter().map(|&name| name.to_owned()).collect();
        Self { title: title.into(), rows: [heading].into_iter().chain(rows).collect() }
    }

    pub fn of_sweep(sweep: &Sweep) -> Self {
        let names = sweep.series.iter().map(|series| series.name.as_str());
        let rows = sweep.steps.iter().enumerate().map(|(step, label)| {
            let points = sweep.series.iter().map(|series| series.points[step].as_ref());
            let cells = points
                .map(|point| point.map_or("-".into(), |point| cell(sweep.metric, &point.figure)));
            [label.clone()].into_iter().chain(cells).collect()
        });
        let axis =
            sweep.axis.rsplit(' ').next().filter(|&word| word == "size").unwrap_or(sweep.axis);
        Self::new(&sweep.title, &[axis].into_iter().chain(names).collect::<Vec<_>>(), rows)
    }

    /// The ratios and the comparison of builds, where there are any.
    pub fn summaries(results: &Results) -> impl Iterator<Item = Self> {
        let heading = ["work", "SDP", "against", "its figure", "ratio", "target", ""];
        let ratios =
            Self::new("Ratios and targets", &heading, results.ratios.iter().map(ratio_row));
        let heading = ["command", "figure", "other build", "this build", "ratio", "difference"];
        let changes =
            Self::new("Against the other build", &heading, results.against.iter().map(change_row));
        [ratios, changes].into_iter().filter(|table| table.rows.len() > 1)
    }

    pub fn text(&self) -> Result<String> {
        let mut writer = TabWriter::new(Vec::new());
        for row in &self.rows {
            writeln!(
                writer,
                "  {}",
                row.iter().map(|cell| printable(cell)).collect::<Vec<_>>().join("\t")
            )?;
        }
        let aligned = String::from_utf8(writer.into_inner()?)?;
        Ok(aligned.lines().fold(self.title.clone(), |text, line| text + "\n" + line.trim_end()))
    }
}

fn ratio_row(row: &Ratio) -> Vec<String> {
    let bound = |value: f64| {
        if row.ratio.is_some() { format!("{value} x") } else { row.metric.show(value) }
    };
    let target = row.target.map(|target| match target {
        Target::AtLeast(value) => format!(">= {}", bound(value)),
        Target::AtMost(value) => format!("<= {}", bound(value)),
    });
    let cells = [
        Some(row.title.clone()),
        Some(cell(row.metric, &row.sdp.figure)),
        row.baseline_name.clone(),
        row.baseline.as_ref().map(|point| cell(row.metric, &point.figure)),
        row.ratio.as_ref().map(ratio_cell),
        target,
        row.met.map(|met| if met { "met" } else { "MISSED" }.into()),
    ];
    cells.map(Option::unwrap_or_default).into()
}

fn change_row(row: &Change) -> Vec<String> {
    let verdict = match row.exceeds_noise {
        None => "too few rounds to tell",
        Some(false) => "within the noise",
        Some(true) if (row.ratio.median > 1.0) == row.metric.higher_is_better() => "BETTER",
        Some(true) => "WORSE",
    };
    let (before, after) = (cell(row.metric, &row.before), cell(row.metric, &row.after));
    vec![
        row.command.clone(),
        row.metric.label().into(),
        before,
        after,
        ratio_cell(&row.ratio),
        verdict.into(),
    ]
}

pub fn text(results: &Results) -> Result<String> {
    let tables = results.sweeps.iter().map(Table::of_sweep).chain(Table::summaries(results));
    let mut blocks =
        vec![format!("Fabric: {}. Medians of {} round(s).", results.fabric, results.rounds)];
    blocks.extend(tables.map(|table| table.text()).collect::<Result<Vec<_>>>()?);
    blocks.extend(
        results.notes.iter().map(|note| printable(note)).reduce(|all, note| all + "\n" + &note),
    );
    Ok(blocks.join("\n\n"))
}

/// One row for each figure, in base units.
pub fn csv(results: &Results) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([
        "table",
        "row",
        "series",
        "metric",
        "median",
        "lower_quartile",
        "upper_quartile",
        "rounds",
    ])?;
    let mut write = |table: &str, row: &str, series: &str, metric: Metric, figure: &Figure| {
        let Figure { median, lower_quartile, upper_quartile, rounds } = figure;
        writer.serialize((
            table,
            row,
            series,
            metric,
            median,
            lower_quartile,
            upper_quartile,
            rounds.len(),
        ))
    };
    for sweep in &results.sweeps {
        for series in &sweep.series {
            for (step, point) in sweep.steps.iter().zip(&series.points) {
                point.iter().try_for_each(|point| {
                    write(sweep.name, step, &series.name, sweep.metric, &point.figure)
                })?;
            }
        }
    }
    for row in &results.ratios {
        write("ratios", &row.title, "SDP", row.metric, &row.sdp.figure)?;
        if let (Some(name), Some(baseline), Some(ratio)) =
            (&row.baseline_name, &row.baseline, &row.ratio)
        {
            write("ratios", &row.title, name, row.metric, &baseline.figure)?;
            write("ratios", &row.title, &format!("ratio to {name}"), row.metric, ratio)?;
        }
    }
    for row in &results.against {
        for (series, figure) in
            [("other build", &row.before), ("this build", &row.after), ("ratio", &row.ratio)]
        {
            write("against", &row.command, series, row.metric, figure)?;
        }
    }
    Ok(writer.into_inner()?)
}
