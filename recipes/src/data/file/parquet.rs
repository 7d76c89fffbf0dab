//! Parquet files, read a page at a time.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::{Map, Value};

use super::{Body, MOST_ROW_BYTES, Place, Record, Records, not_utf8, too_large};
use crate::data::fields::{is_known, is_main, unknown_shape};
use crate::error::excerpt;
use crate::{Data, Error, Result};

/// How many values of a column are decoded at a time. Each may be a book.
const BATCH: usize = 64;

pub(super) fn records(file: File, path: &Path, data: &Data) -> Result<Records> {
    let at_file = |error: Error| error.at(path.display());
    let reader = guarded(|| SerializedFileReader::new(file)).map_err(at_file)?;
    let schema = reader.metadata().file_metadata().schema();
    let columns = if schema.is_group() { schema.get_fields() } else { &[] };
    let names = Vec::from_iter(columns.iter().map(|column| column.name().to_string()));
    if !names.iter().any(|name| is_main(name, data)) {
        return Err(at_file(unknown_shape(&names, data)));
    }
    // The other columns may be large, or of types that have no reading as text.
    let wanted = columns.iter().filter(|column| is_known(column.name(), data)).cloned().collect();
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted).build();
    let rows = guarded(|| RowIter::from_file_into(Box::new(reader)).project(Some(projection?)));
    let mut rows = rows.map_err(at_file)?.with_batch_size(BATCH);
    let rows = std::iter::from_fn(move || guarded(|| rows.next().transpose()).transpose());
    Ok(Box::new(rows.zip(1..).map(move |(row, number)| {
        let mut bytes = 0;
        let fields = row.and_then(|row| object(&row, &mut bytes)).and_then(|mut fields| {
            // So that a message can list every column.
            names.iter().for_each(|name| _ = fields.entry(name).or_insert(Value::Null));
            if bytes > MOST_ROW_BYTES { Err(too_large()) } else { Ok(fields) }
        });
        Record { place: Place::Row(number), bytes, body: fields.map(Body::Fields) }
    })))
}

/// Parquet gives every object each field that any has, so a null is a field that was not there.
fn object(row: &Row, bytes: &mut usize) -> Result<Map<String, Value>> {
    let fields = row.get_column_iter().filter(|(_, field)| !matches!(field, Field::Null));
    fields.map(|(name, field)| Ok((name.clone(), value(field, bytes)?))).collect()
}

/// Adds the value's size to `bytes`.
fn value(field: &Field, bytes: &mut usize) -> Result<Value> {
    let value = match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => (*flag).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(text) => str::from_utf8(text.data()).map_err(|_| not_utf8())?.into(),
        Field::Group(row) => object(row, bytes)?.into(),
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| value(item, bytes)).collect::<Result<_>>()?
        }
        Field::MapInternal(map) => {
            let entry = |(key, item): &(Field, Field)| {
                let key = if let Field::Str(key) = key { key.clone() } else { key.to_string() };
                Ok((key, value(item, bytes)?))
            };
            map.entries().iter().map(entry).collect::<Result<Map<_, _>>>()?.into()
        }
        _ => {
            let problem = "the row holds a date, a time or a decimal, which has no one spelling";
            return Err(Error::new(problem, "cast the column to strings"));
        }
    };
    *bytes += value.as_str().map_or(size_of::<u32>(), str::len);
    Ok(value)
}

/// Runs the `parquet` crate, which panics on some damaged files and on types that it lacks. Such a
/// panic becomes an error, and is not printed.
fn guarded<T>(read: impl FnOnce() -> std::result::Result<T, ParquetError>) -> Result<T> {
    thread_local!(static IS_READING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |report| {
            if !IS_READING.get() {
                usual(report);
            }
        }));
    });
    IS_READING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    IS_READING.set(false);
    let cause = match result {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => excerpt(cause),
        Err(panic) => excerpt(panic.downcast_ref::<String>().map_or("it is malformed", |s| s)),
    };
    Err(Error::new(
        format!("cannot read it as Parquet: {cause}"),
        "copy or download it again; or write it again with snappy, zstd, gzip or lz4, or as JSONL",
    ))
}
