//! Files to a store of examples: from the cache, or else tokenised on every core.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::encode::{Encoder, Outcome};
use super::file::{self, Place, Record, Records};
use super::notes::{Report, Tally};
use super::pieces::Cutter;
use super::spool::Spool;
use super::store::{self, Store};
use super::{TokenCache, key};
use crate::{Data, Error, Result, Warning};

/// The text that each thread is given at a time: enough to even out long and short rows.
const THREAD_BYTES: usize = 1 << 20;
/// What a row costs beside its text.
const ROW_BYTES: usize = 256;

/// What is known of a store beside its tokens.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub examples: usize,
    pub digest: u128,
    pub end_of_turn: BTreeMap<u32, String>,
    pub report: Report,
}

pub(super) struct Tokenised {
    pub store: Store,
    pub summary: Summary,
    pub warnings: Vec<Warning>,
}

pub(super) struct Reader<'a> {
    pub encoder: Encoder<'a>,
    pub data: &'a Data,
    pub cache: &'a TokenCache,
    /// The part of the cache's key that all files share.
    pub settings: Xxh3,
    /// Told how many rows are done.
    pub progress: &'a mut dyn FnMut(usize),
}

impl Reader<'_> {
    /// `key_name` is the recipe's key that lists the files.
    pub fn read(&mut self, files: &[PathBuf], key_name: &str) -> Result<Tokenised> {
        let stamps = || Vec::from_iter(files.iter().map(|file| key::stamp(file)));
        let before = stamps();
        let key = key::of_files(&self.settings, files);
        if let Some((store, summary)) = key.and_then(|key| self.cache.open(key))
            && let Ok(summary) = serde_json::from_slice::<Summary>(&summary)
        {
            return Ok(Tokenised { warnings: summary.report.warnings(files), store, summary });
        }
        let mut intake = Intake::new(Spool::new(self.cache, key.unwrap_or(0)), self.data);
        for (index, path) in files.iter().enumerate() {
            let rows_before = intake.tally.rows;
            self.tokenise(files, index, &mut intake)?;
            if intake.tally.rows == rows_before {
                let help = format!("add rows to it, or take it out of {key_name}");
                return Err(Error::new(format!("{} has no rows", path.display()), help));
            }
        }
        let Intake { spool, tally, examples, digest, end_of_turn, .. } = intake;
        let report = tally.report(self.data);
        if examples == 0 {
            return Err(report.nothing_left(files, key_name));
        }
        let summary = Summary { examples, digest: digest.digest128(), end_of_turn, report };
        let may_keep = key.is_some() && !tally.has_estimates() && before == stamps();
        let (store, warning) =
            spool.finish(serde_json::to_vec(&summary).ok().filter(|_| may_keep))?;
        let warnings = summary.report.warnings(files).into_iter().chain(warning).collect();
        Ok(Tokenised { store, summary, warnings })
    }

    fn tokenise(&mut self, files: &[PathBuf], index: usize, intake: &mut Intake) -> Result<()> {
        let mut records = file::open(&files[index], self.data)?;
        let (encoder, mut chunk) = (&self.encoder, next_chunk(&mut records));
        while !chunk.is_empty() {
            let is_sound = chunk.iter().all(|record| record.body.is_ok());
            let encode =
                |record: Record| (record.place, record.body.and_then(|b| encoder.encode(b)));
            // All results are kept, so that the error is the file's first, whatever the threads did.
            let (results, next): (Vec<_>, _) = rayon::join(
                || chunk.into_par_iter().map(encode).collect(),
                || if is_sound { next_chunk(&mut records) } else { Vec::new() },
            );
            for (place, result) in results {
                let named = || format!("{}{place}", files[index].display());
                intake.add(result.map_err(|error| encoder.blame(error, named()))?, index, place)?;
            }
            (self.progress)(intake.tally.rows);
            chunk = next;
        }
        Ok(())
    }
}

fn next_chunk(records: &mut Records) -> Vec<Record> {
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    for record in records {
        bytes += ROW_BYTES + record.bytes;
        let is_last = record.body.is_err() || bytes >= THREAD_BYTES * rayon::current_num_threads();
        chunk.push(record);
        if is_last {
            break;
        }
    }
    chunk
}

/// Takes what the rows gave, in file order.
struct Intake<'a> {
    spool: Spool<'a>,
    tally: Tally,
    examples: usize,
    digest: Xxh3,
    end_of_turn: BTreeMap<u32, String>,
    cutter: Cutter,
}

impl<'a> Intake<'a> {
    fn new(spool: Spool<'a>, data: &Data) -> Self {
        let (tally, digest, end_of_turn) = Default::default();
        let cutter = Cutter::new(data.max_length);
        Self { spool, tally, examples: 0, digest, end_of_turn, cutter }
    }

    fn add(&mut self, outcome: Outcome, file: usize, place: Place) -> Result<()> {
        let Outcome { mut examples, notes, end_of_turn, passage } = outcome;
        self.end_of_turn.extend(end_of_turn);
        match &passage {
            None => self.tally.add_row(notes, file, place),
            Some((tokens, is_last)) => {
                // Each piece of a text file is a row, so that a share of one can be held out.
                examples = self.cutter.cut(tokens.clone(), *is_last);
                examples.iter().for_each(|_| self.tally.add_row(notes.clone(), file, place));
            }
        }
        for (index, example) in examples.iter().enumerate() {
            self.spool.push(example, index == 0 || passage.is_some())?;
            store::add_to_digest(&mut self.digest, example);
        }
        self.examples += examples.len();
        Ok(())
    }
}
