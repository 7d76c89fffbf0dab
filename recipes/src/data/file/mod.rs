//! A data file as a stream of records, whatever its format.
//!
//! `source` turns the bytes into text, and `detect` tells the format from the start of it. `json`,
//! `table`, `prose` and `parquet` each read one format, holding little more than a row at a time.

mod detect;
mod json;
mod parquet;
mod prose;
mod source;
mod table;

use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};

use self::detect::Format;
pub(super) use self::detect::suffix;
pub(super) use self::json::parse;
pub(super) use self::prose::Passage;
use self::source::Source;
use crate::{Data, Error, Result};

/// The largest row. The longest books are a tenth of this.
const MOST_ROW_BYTES: usize = 64 << 20;

/// Where a record is in its file. Lines and rows count from 1.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Line(usize),
    Row(usize),
    /// An item of a JSON array, whose items may all be on one line.
    Item {
        line: usize,
        row: usize,
    },
}

/// What follows the file's name in a message.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, ":{line}"),
            Self::Row(row) => write!(f, ", row {row}"),
            Self::Item { line, row } => write!(f, ":{line}, row {row}"),
        }
    }
}

pub(super) struct Record {
    pub place: Place,
    /// About how much text it holds.
    pub bytes: usize,
    /// What is there, or why it cannot be read, in which case no later record is to be asked for.
    pub body: Result<Body>,
}

pub(super) enum Body {
    /// It is parsed later, on whichever thread encodes it.
    Json(Vec<u8>),
    Fields(Map<String, Value>),
    Passage(Passage),
}

pub(super) type Records = Box<dyn Iterator<Item = Record> + Send>;

/// `data` names the columns by which a table's header is found.
pub(super) fn open(path: &Path, data: &Data) -> Result<Records> {
    let text = match Source::open(path)? {
        Source::Parquet(file) => return parquet::records(file, path, data),
        Source::Text(text) => text,
    };
    Ok(match detect::format(&text.head, &suffix(path), data).map_err(|e| e.at(path.display()))? {
        Format::JsonLines => Box::new(json::lines(text)),
        Format::JsonValues => Box::new(json::Values::new(text)),
        Format::Table(header) => Box::new(table::Rows::new(text, header)),
        Format::Prose => Box::new(prose::Passages::new(text)),
    })
}

fn too_large() -> Error {
    Error::new(
        format!("the row is larger than {} MiB", MOST_ROW_BYTES >> 20),
        "look for a quote or a bracket that is not closed, or split the row",
    )
}

fn not_utf8() -> Error {
    Error::new("the text is not UTF-8", "save the file as UTF-8; in Excel, that is \"CSV UTF-8\"")
}
