//! `metrics.jsonl`: a line for each step and each evaluation, once, however often the run is cut
//! short. TensorBoard's events mirror it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::folder::{EVENTS, METRICS, unwritable};
use crate::error::Result;
use crate::report::history::History;
use crate::report::tensorboard::Board;
use crate::{Evaluation, StepReport};

pub(super) struct Metrics {
    run: PathBuf,
    file: File,
    board: Board,
    pub history: History,
}

/// What the metrics of the `run` say of its first `done` steps.
pub(crate) fn history(run: &Path, done: u64) -> io::Result<History> {
    read(run, done)?.map(|read| Ok(read?.0)).collect()
}

/// The lines of the first `done` steps, each with its bytes.
fn read(run: &Path, done: u64) -> io::Result<impl Iterator<Item = io::Result<(Value, u64)>>> {
    let mut reader = BufReader::new(File::open(run.join(METRICS))?);
    let mut next = move || {
        let mut text = Vec::new();
        reader.read_until(b'\n', &mut text)?;
        // What a power failure tears lies after the last checkpoint.
        let line: Value = serde_json::from_slice(&text).unwrap_or_default();
        let is_later = line["step"].as_u64().map_or(text.contains(&0), |step| step > done);
        Ok((done > 0 && !is_later && text.ends_with(b"\n")).then_some((line, text.len() as u64)))
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

impl Metrics {
    /// Opens or makes the file in the `run`'s folder, and cuts off what follows the first `done` steps.
    pub fn open(run: &Path, done: u64) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(run.join(METRICS))?;
        let (mut history, mut kept) = (History::default(), 0);
        for read in read(run, done)? {
            let (line, bytes) = read?;
            history.add(&line);
            kept += bytes;
        }
        file.set_len(kept)?;
        let lines = read(run, done)?.map_while(|read| Some(read.ok()?.0));
        let board = Board::create(&run.join(EVENTS), lines, history.all_seconds())?;
        Ok(Self { run: run.into(), file, board, history })
    }

    /// A figure that is not finite is written as null.
    pub fn add_step(
        &mut self,
        step: u64,
        report: &StepReport,
        seconds: f64,
        matrix_rate: Option<f64>,
    ) -> Result<()> {
        let mut line = json!({
            "step": step,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": report.learning_rate,
            "tokens": report.tokens,
            "target_tokens": report.target_tokens,
            "seconds": seconds,
        });
        if let Some(rate) = matrix_rate {
            line["matrix_share"] = (report.flops / seconds / rate).into();
        }
        if let Some(scale) = report.loss_scale {
            line["loss_scale"] = scale.into();
        }
        if report.skipped {
            line["skipped"] = true.into();
        }
        self.add(&line)
    }

    pub fn add_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        let fields = [("step".into(), step.into())].into_iter().chain(evaluation.fields());
        self.add(&Value::Object(fields.collect()))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(|cause| unwritable(&self.run.join(METRICS), &cause))
    }

    fn add(&mut self, line: &Value) -> Result<()> {
        self.history.add(line);
        let failed =
            |name, cause| unwritable(&self.run.join(name), &cause).and_then_try(super::RESUME);
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| failed(METRICS, cause))?;
        self.board.add(line).map_err(|cause| failed(EVENTS, cause))
    }
}
