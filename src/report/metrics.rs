//! Curves and totals from the lines of `metrics.jsonl`.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Point {
    pub step: u64,
    /// None if it was not finite.
    pub figure: Option<f64>,
}

/// The field `key` of each line that has it.
pub(super) fn curve(lines: &[Value], key: &str) -> Vec<Point> {
    derived(lines, key, |line| line[key].as_f64())
}

/// A figure for each line that has the field `key`.
pub(super) fn derived(
    lines: &[Value],
    key: &str,
    figure: impl Fn(&Value) -> Option<f64>,
) -> Vec<Point> {
    let having = lines.iter().filter(|line| line.get(key).is_some());
    let point = |line: &Value| Some(Point { step: line["step"].as_u64()?, figure: figure(line) });
    having.filter_map(point).collect()
}

pub(super) fn tokens_per_second(line: &Value) -> Option<f64> {
    Some(line["tokens"].as_f64()? / line["seconds"].as_f64()?).filter(|rate| rate.is_finite())
}

/// The sum of the field `key`.
pub(super) fn total(lines: &[Value], key: &str) -> f64 {
    lines.iter().filter_map(|line| line[key].as_f64()).fold(0.0, |sum, figure| sum + figure)
}

/// The point with the lowest finite figure.
pub(super) fn lowest(points: &[Point]) -> Option<Point> {
    let finite = points.iter().filter_map(|point| Some((point.figure?, *point)));
    finite.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, point)| point)
}
