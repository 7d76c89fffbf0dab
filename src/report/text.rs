//! Users' text as HTML or Markdown that shows it and does nothing else, and figures for people.

use std::path::Path;

/// Spells out control characters, and those that turn the direction of the text around them.
fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let turns = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if turns || (c.is_control() && c != '\n' && c != '\t') {
            // TOML, JSON and Python all read this form back as the character.
            shown += &format!("\\u{:04X}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// For an element's contents, or an attribute in double quotes.
pub(super) fn escape(text: &str) -> String {
    let text = visible(text).replace('&', "&amp;").replace('"', "&quot;");
    text.replace('<', "&lt;").replace('>', "&gt;")
}

/// More backticks than `text` has in a row.
fn fence(text: &str, fewest: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(fewest.max(longest + 1))
}

/// A Markdown code span, for anywhere but a table.
pub(super) fn code_span(text: &str) -> String {
    let text = visible(text).replace('\n', "\\n");
    let fence = fence(&text, 1);
    let gap = if text.contains('`') || text.is_empty() { " " } else { "" };
    format!("{fence}{gap}{text}{gap}{fence}")
}

/// A Markdown code block.
pub(super) fn code_block(language: &str, text: &str) -> String {
    let fence = fence(text, 3);
    format!("{fence}{language}\n{}\n{fence}", visible(text).trim_end_matches('\n'))
}

/// The last part of a path.
pub(crate) fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

/// To four significant digits.
pub(super) fn figure(value: Option<f64>) -> String {
    let Some(value) = value else { return "not finite".into() };
    match value.abs() {
        0.0 => "0".into(),
        size @ 1e-2..1e3 => format!("{value:.*}", (3.0 - size.log10().floor()) as usize),
        1e3..1e7 if value > 0.0 => count(value.round() as u64),
        _ => format!("{value:.3e}"),
    }
}

pub(super) fn percent(share: Option<f64>) -> String {
    share.map_or_else(|| figure(None), |share| format!("{:.1}%", 100.0 * share))
}

/// With commas between the thousands.
pub(super) fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// As in `1 step` and `2,000 steps`.
pub(super) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_four_digits_at_any_size() {
        let found = [0.0, 2e-4, 0.012345, 2.0, 123.45, 1_020_003.4, 3e30].map(Some).map(figure);
        assert_eq!(found, ["0", "2.000e-4", "0.01235", "2.000", "123.5", "1,020,003", "3.000e30"]);
    }
}
