//! What the diagrams and plots share.

use std::io::{self, Write};

/// Colours that stay apart for colour-blind readers.
pub(crate) const COLOURS: [&str; 6] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

pub(crate) fn open(out: &mut impl Write, width: usize, height: usize) -> io::Result<()> {
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>"#
    )
}

/// `anchor` is `start`, `middle` or `end`.
pub(crate) fn text(
    out: &mut impl Write,
    (x, y): (f64, f64),
    anchor: &str,
    colour: &str,
    text: &str,
) -> io::Result<()> {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    writeln!(
        out,
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
    )
}

pub(crate) fn line(
    out: &mut impl Write,
    points: &[(f64, f64)],
    colour: &str,
    width: f64,
) -> io::Result<()> {
    let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    let points = points.join(" ");
    writeln!(
        out,
        r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#
    )
}
