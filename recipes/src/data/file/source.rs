//! A file's bytes as text: unzipped, in UTF-8, and with every line ending as `\n`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{MOST_ROW_BYTES, too_large};
use crate::{Error, Result};

/// How much of a file its format is told from.
const HEAD_BYTES: usize = 256 << 10;
const BOM: &[u8] = b"\xEF\xBB\xBF";

type Stream = Box<dyn Read + Send>;

pub(super) enum Source {
    Parquet(File),
    Text(Text),
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        Self::of(path).map_err(|cause| unreadable(path, cause))
    }

    fn of(path: &Path) -> io::Result<Self> {
        let (mut magic, mut stream) = peek(File::open(path)?, 4)?;
        let is_zipped = magic.starts_with(b"\x1F\x8B");
        if is_zipped {
            (magic, stream) = peek(MultiGzDecoder::new(stream), 4)?;
        }
        if magic == b"PAR1" {
            // Parquet is read from its end, so it has to be a plain file.
            if !is_zipped && path.is_file() {
                return File::open(path).map(Self::Parquet);
            }
            let mut copy = tempfile::tempfile()?;
            return io::copy(&mut stream, &mut copy).map(|_| Self::Parquet(copy));
        }
        let utf8 =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stream);
        let (head, stream) = peek(Newlines { inner: utf8, after_return: false }, HEAD_BYTES)?;
        let whole_lines = match head.iter().rposition(|&byte| byte == b'\n') {
            Some(end) if head.len() == HEAD_BYTES => &head[..=end],
            _ => &head,
        };
        let head = String::from_utf8_lossy(whole_lines).into_owned();
        Ok(Self::Text(Text { head, reader: BufReader::with_capacity(64 << 10, stream), lines: 0 }))
    }
}

/// The first `bytes` of a stream, and the whole stream again.
fn peek(mut stream: impl Read + Send + 'static, bytes: usize) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = Vec::new();
    stream.by_ref().take(bytes as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

pub(super) struct Text {
    /// Its first lines, which `reader` has yet to give.
    pub head: String,
    pub reader: BufReader<Stream>,
    /// How many lines have been read.
    pub lines: usize,
}

impl Text {
    /// The next line, without its ending.
    pub fn line(&mut self) -> Option<Result<Vec<u8>>> {
        let mut line = Vec::new();
        self.lines += 1;
        match self.reader.by_ref().take(MOST_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line) {
            Err(cause) => return Some(Err(broken(cause))),
            Ok(0) => return None,
            Ok(_) => line.pop_if(|last| *last == b'\n'),
        };
        // Joined files have a byte order mark at each seam.
        if line.starts_with(BOM) {
            line.drain(..BOM.len());
        }
        Some(if line.len() > MOST_ROW_BYTES { Err(too_large()) } else { Ok(line) })
    }
}

/// Turns `\r\n` and `\r` into `\n`.
struct Newlines<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.inner.read(buffer)?;
            if length == 0 || !self.after_return && !buffer[..length].contains(&b'\r') {
                return Ok(length);
            }
            let mut kept = 0;
            for at in 0..length {
                let byte = buffer[at];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}

const COPY_AGAIN: &str = "it may be damaged or cut short: copy or download it again";

pub(super) fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot read on from here: {cause}"), COPY_AGAIN)
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    let help = match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => COPY_AGAIN,
        _ => {
            "set data.train, and any data.eval, to a file or a list of files: JSONL, JSON, CSV, \
             TSV, Parquet or text. A path in a recipe starts from the recipe's folder"
        }
    };
    Error::unreadable(path, cause, help)
}
