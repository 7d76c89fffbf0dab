//! Text files as editors save them, and users' text as a terminal may show it.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::{Error, Result};

/// Reads a file in UTF-8, or in the encoding of its byte order mark, with every line ending as `\n`.
/// `help` is the cure for a file that cannot be opened.
pub(crate) fn read(path: &Path, help: &str) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|cause| Error::unreadable(path, cause, help))?;
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let text = text.filter(|text| !text.contains('\0'));
    let text =
        text.ok_or_else(|| Error::unreadable(path, "it is not UTF-8 text", "save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The text with an escape such as `\u{1b}` for each character that a terminal would obey rather
/// than show, line breaks included.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || reorders(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}
