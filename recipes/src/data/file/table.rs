//! CSV and TSV: finding the header, and reading the rows under it. Every cell is text.
//!
//! The cells are split here because the `csv` crate forgives any misplaced quote, and so would
//! silently join rows or drop characters.

use serde_json::Value;

use super::source::Text;
use super::{Body, MOST_ROW_BYTES, Place, Record, not_utf8, too_large};
use crate::data::fields::{folded, is_known, is_main};
use crate::error::excerpt;
use crate::{Data, Error, Result};

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// How far down a header is looked for, and how many rows it is tried on.
const SAMPLE: usize = 30;
const QUOTING: &str = "put a cell in \"quotes\" if it holds the delimiter, a line break or a quote, \
                       and write a quote in it twice";

#[derive(Clone, Copy)]
struct Dialect {
    delimiter: char,
    /// Whether a space follows each delimiter, as in `prompt, completion`.
    spaced: bool,
}

impl Dialect {
    /// The cells of the row that starts with `line`. `more` gives the lines after it.
    fn cells(
        self,
        line: &str,
        mut more: impl FnMut() -> Option<Result<String>>,
    ) -> Result<Vec<String>> {
        let (mut row, mut at, mut cells) = (line.to_string(), 0, Vec::new());
        loop {
            let plain = |row: &str| row[at..].find(self.delimiter).map_or(row.len(), |n| at + n);
            let (cell, end) = if row[at..].starts_with('"') {
                let close = closing_quote(&mut row, at + 1, &mut more)?;
                let (inside, after) =
                    (&row[at + 1..close], row[close + 1..].trim_start_matches(' '));
                if after.is_empty() || after.starts_with(self.delimiter) {
                    (inside.replace("\"\"", "\""), row.len() - after.len())
                } else if self.delimiter == '\t' && !inside.contains('\n') {
                    // Many programs write TSV with no quoting, so this is a cell's own quote.
                    (row[at..plain(&row)].to_string(), plain(&row))
                } else {
                    let problem = format!("text follows a closing quote: {}", excerpt(after));
                    return Err(Error::new(problem, QUOTING));
                }
            } else {
                (row[at..plain(&row)].to_string(), plain(&row))
            };
            cells.push(cell);
            if end == row.len() {
                return Ok(cells);
            }
            at = end + 1 + usize::from(self.spaced && row[end + 1..].starts_with(' '));
        }
    }
}

/// Where the quoted cell that starts at `from` ends. Lines are added to `row` until it does.
fn closing_quote(
    row: &mut String,
    mut from: usize,
    more: &mut impl FnMut() -> Option<Result<String>>,
) -> Result<usize> {
    loop {
        match row[from..].find('"').map(|found| from + found) {
            Some(quote) if row[quote + 1..].starts_with('"') => from = quote + 2,
            Some(quote) => return Ok(quote),
            None if row.len() > MOST_ROW_BYTES => return Err(too_large()),
            None => {
                let line =
                    more().ok_or_else(|| Error::new("a quote is never closed", QUOTING))??;
                from = row.len();
                row.extend(["\n", &line]);
            }
        }
    }
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.trim().is_empty()).count()
}

/// A line that may be a table's header.
pub(super) struct Header {
    pub line: usize,
    pub names: Vec<String>,
    /// How many of the names are those of something to train on.
    pub known: usize,
    /// Whether there are rows under it, most of them as wide as it is.
    pub fits_its_rows: bool,
    /// Whether the lines above it are narrower, as titles are.
    tops_the_table: bool,
    dialect: Dialect,
}

impl Header {
    /// The line that names most of the columns that can be trained on, if any does.
    pub fn by_names(head: &str, data: &Data) -> Option<Self> {
        let named = Self::candidates(head).filter_map(|mut header| {
            header.known = header.names.iter().filter(|name| is_main(name, data)).count();
            // One such word may be just a cell of some row.
            (header.known > usize::from(!header.tops_the_table)).then_some(header)
        });
        named.min_by_key(|h| (usize::MAX - h.known, !h.fits_its_rows, h.line))
    }

    /// The first line of short names that stands above rows of its own width.
    pub fn by_looks(head: &str) -> Option<Self> {
        let is_name = |name: &String| {
            name.split_whitespace().count() <= 3 && !name.contains(['.', '!', '?', '{'])
        };
        let found = Self::candidates(head).filter(|header| {
            let is_header = filled(&header.names) > 1 && header.names.iter().all(is_name);
            is_header && header.fits_its_rows && header.tops_the_table
        });
        found.min_by_key(|header| header.line)
    }

    fn candidates(head: &str) -> impl Iterator<Item = Self> {
        let lines = head.lines().take(SAMPLE).count();
        DELIMITERS.into_iter().flat_map(move |delimiter| {
            let mut widest = 0;
            (1..=lines).filter_map(move |line| {
                let mut rest = head.lines().skip(line - 1);
                let first = rest.next()?;
                let spaced = first.contains(delimiter)
                    && first.split(delimiter).skip(1).all(|name| name.starts_with(' '));
                let dialect = Dialect { delimiter, spaced };
                let names = dialect.cells(first, || None).ok()?;
                let tops_the_table = widest < filled(&names).max(2);
                widest = widest.max(filled(&names));
                let rows = std::iter::from_fn(|| {
                    dialect.cells(rest.next()?, || Some(Ok(rest.next()?.to_string()))).ok()
                });
                let rows = Vec::from_iter(rows.take(SAMPLE).filter(|cells| filled(cells) > 0));
                let fitting = rows.iter().filter(|cells| cells.len() == names.len()).count();
                let fits_its_rows = fitting > 0 && 10 * fitting >= 9 * rows.len();
                Some(Self { line, names, known: 0, fits_its_rows, tops_the_table, dialect })
            })
        })
    }

    /// Refuses a header that gives one of the names that matter to two columns.
    pub fn checked(self, data: &Data) -> Result<Self> {
        let mut known = self.names.iter().filter(|name| is_known(name, data));
        let mut seen = std::collections::BTreeSet::new();
        match known.find(|name| !seen.insert(folded(name))) {
            Some(name) => Err(Error::new(
                format!("the header on line {} has two columns called {name:?}", self.line),
                "rename or remove one of them",
            )),
            None => Ok(self),
        }
    }
}

pub(super) struct Rows {
    text: Text,
    header: Header,
}

impl Rows {
    pub fn new(text: Text, header: Header) -> Self {
        Self { text, header }
    }

    /// The cells of the row that starts with `line`; none if that is no row of data.
    fn cells(&mut self, line: Result<Vec<u8>>) -> Result<Option<Vec<String>>> {
        let Header { names, dialect, .. } = &self.header;
        let line = line?;
        if self.text.lines <= self.header.line {
            return Ok(None);
        }
        let utf8 = |line| String::from_utf8(line).map_err(|_| not_utf8());
        let cells = dialect.cells(&utf8(line)?, || Some(self.text.line()?.and_then(utf8)))?;
        // Joined files have the header again at each seam.
        if filled(&cells) == 0 || cells == *names {
            return Ok(None);
        }
        let named = names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |at| at + 1);
        if cells.len() < named || cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            let (found, wanted, delimiter) = (cells.len(), names.len(), dialect.delimiter);
            return Err(Error::new(
                format!(
                    "the header has {wanted} columns between {delimiter:?}, and the row {found}"
                ),
                format!("remove the line if it is a note or a total; or {QUOTING}"),
            ));
        }
        Ok(Some(cells))
    }
}

impl Iterator for Rows {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        loop {
            let line = self.text.line()?;
            let place = Place::Line(self.text.lines);
            let Some(cells) = self.cells(line).transpose() else { continue };
            let bytes = cells.iter().flatten().map(String::len).sum();
            let names = self.header.names.iter().cloned();
            let fields = cells.map(|cells| names.zip(cells.into_iter().map(Value::from)).collect());
            return Some(Record { place, bytes, body: fields.map(Body::Fields) });
        }
    }
}
