//! The few SVG elements that a diagram needs.

use std::io::{self, Write};

pub(super) fn open(out: &mut impl Write, width: usize, height: usize) -> io::Result<()> {
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>"#
    )
}

/// `anchor` is `start`, `middle` or `end`.
pub(super) fn text(
    out: &mut impl Write,
    (x, y): (f64, f64),
    anchor: &str,
    colour: &str,
    text: &str,
) -> io::Result<()> {
    let text = html_escape::encode_text(text);
    writeln!(
        out,
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
    )
}

pub(super) fn line(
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
