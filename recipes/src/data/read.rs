//! Sources to a store of examples: from the cache, or else tokenised on every core.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::encode::{EncodedRow, Encoder};
use super::faults::Faults;
use super::file::{Body, Record, RowPosition};
use super::intake::{Intake, Summary};
use super::sources::{Listed, Role};
use super::spool::Spool;
use super::store::Store;
use super::stream::{Item, RecordStream};
use super::{Loader, Loading, key, objectives};
use crate::chat::STACK_BYTES;
use crate::{DataSection, Error, Result, Source, Warning};

pub(super) struct Tokenised {
    pub store: Store,
    pub summary: Summary,
    pub warnings: Vec<Warning>,
    /// The file and the place of the longest example.
    pub longest_row: String,
    /// That of each source on the hub.
    pub commits: Vec<String>,
}

pub(super) struct Reader<'a> {
    pub encoder: Encoder<'a>,
    pub data: &'a DataSection,
    pub loader: &'a Loader,
    /// The part of the cache's key that all files share.
    pub settings: Xxh3,
    pub progress: &'a mut dyn FnMut(Loading),
    /// The bad rows so far, if the loader reads on past them.
    pub faults: Faults,
}

/// What became of an item.
struct Done {
    source: usize,
    file: usize,
    place: RowPosition,
    result: std::result::Result<EncodedRow, RowFault>,
}

enum RowFault {
    /// Later rows may be sound.
    Row(Error),
    Fatal(Error),
}

impl Reader<'_> {
    /// There is nothing if rows have gone to [`Reader::faults`].
    pub fn read(&mut self, sources: &[Source], role: Role) -> Result<Option<Tokenised>> {
        let list = |source| {
            Listed::new(source, role, &self.loader.hub, &mut |at| (self.progress)(Loading::Hub(at)))
        };
        let listed = sources.iter().map(list).collect::<Result<Vec<_>>>()?;
        let names = Vec::from_iter(listed.iter().flat_map(Listed::names));
        let finish = |store, summary: Summary, warning: Option<Warning>| {
            let of_sources = listed.iter().flat_map(|it| it.warnings.clone());
            Tokenised {
                store,
                warnings: of_sources
                    .chain(summary.report.warnings(&names))
                    .chain(warning)
                    .collect(),
                longest_row: super::notes::named(&summary.longest, &names).unwrap_or_default(),
                commits: listed.iter().filter_map(|it| it.commit.clone()).collect(),
                summary,
            }
        };
        let stamps = key::stamps(&listed);
        let key = key::of_sources(&self.settings, &listed);
        let cache = &self.loader.cache;
        if let Some((store, summary)) = key.and_then(|key| cache.open(key))
            && let Ok(summary) = serde_json::from_slice::<Summary>(&summary)
        {
            return Ok(Some(finish(store, summary, None)));
        }
        let mut intake =
            Intake::new(&listed, Spool::new(cache, key.unwrap_or(0)), self.data.piece_length());
        let read_before = self.faults.rows;
        self.tokenise(&listed, &names, &mut intake)?;
        if self.faults.rows - read_before > intake.tally.records {
            return Ok(None);
        }
        if let Some((source, _)) = sources.iter().zip(&intake.rows).find(|(_, rows)| **rows == 0) {
            let help = format!("add rows to it, or take it out of {}", role.key());
            return Err(Error::new(format!("{} has no rows", source.origin), help));
        }
        let summary = intake.summary(intake.tally.report(&self.encoder.limit_in_words()));
        if summary.examples.iter().all(|count| *count == 0) {
            return Err(summary.report.nothing_left(&names, role.key()));
        }
        let may_keep =
            key.is_some() && !intake.tally.has_estimates() && stamps == key::stamps(&listed);
        let (store, warning) =
            intake.spool.finish(serde_json::to_vec(&summary).ok().filter(|_| may_keep))?;
        Ok(Some(finish(store, summary, warning)))
    }

    /// While the pool encodes a chunk, this thread stores the one before, and reads the next.
    fn tokenise(&mut self, listed: &[Listed], names: &[String], intake: &mut Intake) -> Result<()> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads());
        let pool = pool.stack_size(STACK_BYTES).build().map_err(Error::no_thread)?;
        let Self { encoder, data, loader, progress, faults, .. } = self;
        let mut stream = RecordStream::new(listed, names, &data.columns);
        let mut chunk = stream.next_chunk(&mut |at| progress(Loading::Hub(at)));
        let mut done = Vec::new();
        while !chunk.is_empty() || !done.is_empty() {
            let mut encoded = Vec::new();
            chunk = pool.in_place_scope(|scope| {
                scope.spawn(|_| {
                    encoded = encode(encoder, listed, data, chunk, loader.reads_past_bad_rows)
                });
                for Done { source, file, place, result } in done.drain(..) {
                    let named = || format!("{}{place}", names[file]);
                    faults.rows += 1;
                    match result {
                        Ok(outcome) => {
                            intake.tally.records += 1;
                            intake.add(outcome, source, file, place)?;
                        }
                        Err(RowFault::Row(error)) => faults.add(error, named()),
                        Err(RowFault::Fatal(error)) if encoder.is_own_fault(&error) => {
                            return Err(error);
                        }
                        Err(RowFault::Fatal(error)) => return Err(error.at(named())),
                    }
                }
                progress(Loading::Rows(intake.tally.rows));
                Ok(stream.next_chunk(&mut |at| progress(Loading::Hub(at))))
            })?;
            done = encoded;
            if done.iter().any(|it| matches!(it.result, Err(RowFault::Fatal(_)))) {
                chunk.clear();
            }
        }
        stream.failure.map_or(Ok(()), Err)
    }
}

/// Items after a fatal one are left out, and none before it, so the error is the same on any threads.
fn encode(
    encoder: &Encoder,
    listed: &[Listed],
    data: &DataSection,
    chunk: Vec<Item>,
    reads_on: bool,
) -> Vec<Done> {
    let first_fatal = AtomicUsize::new(usize::MAX);
    let encode = |(index, Item { source, file, record }): (usize, Item)| {
        if index > first_fatal.load(Relaxed) {
            return None;
        }
        let Record { place, bytes, body, notes } = record;
        let columns = listed[source].source.columns.as_ref().unwrap_or(&data.columns);
        let of_row =
            |error: Error| match reads_on && !error.is_limit && !encoder.is_own_fault(&error) {
                true => RowFault::Row(error),
                false => RowFault::Fatal(error),
            };
        let encode = |body: Body| {
            let record =
                |record: &_, outcome: &mut _| objectives::encode(encoder, record, columns, outcome);
            encoder.encode(body, bytes, notes, record).map_err(of_row)
        };
        let result = body.map_err(RowFault::Fatal).and_then(encode);
        if matches!(result, Err(RowFault::Fatal(_))) {
            first_fatal.fetch_min(index, Relaxed);
        }
        Some(Done { source, file, place, result })
    };
    chunk.into_par_iter().enumerate().filter_map(encode).collect()
}
