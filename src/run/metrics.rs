//! `metrics.jsonl`: a line for each step and each evaluation, once, however often the run is cut
//! short. TensorBoard's events mirror it.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::outcome::{MEND_THE_DISK, unwritable};
use crate::event::{Event, Tell};
use crate::report::tensorboard::Board;
use crate::results::{Evaluation, StepReport};
use crate::saved::history::{History, read_metrics};
use crate::saved::names::{EVENTS, METRICS};

/// No failure to write ends a run. It is told once, and the lines wait in memory for the next try.
pub(super) struct Metrics {
    run: PathBuf,
    file: File,
    /// The bytes of the lines that are in the file.
    written: u64,
    waiting: String,
    /// There is none after a failed write, until the events have been written anew.
    board: Option<Board>,
    is_failing: bool,
    pub history: History,
}

impl Metrics {
    /// Opens or makes the file in the `run`'s folder, and cuts off what follows the first `done` steps.
    pub fn open(run: &Path, done: u64) -> io::Result<Self> {
        let file = open_file(run)?;
        let mut history = History::default();
        let mut kept = 0;
        for read in read_metrics(run, done)? {
            let (line, bytes) = read?;
            history.add(&line);
            kept += bytes;
        }
        file.set_len(kept)?;
        Ok(Self {
            run: run.into(),
            file,
            written: kept,
            waiting: String::new(),
            board: Some(board(run, &history)?),
            is_failing: false,
            history,
        })
    }

    /// For a run whose folder has been renamed.
    pub fn moved_to(&mut self, run: &Path) {
        self.run = run.into();
    }

    /// For a run whose folder has been deleted. The open file still has its lines.
    pub fn copy_to(&mut self, run: &Path) -> io::Result<()> {
        let mut copy = open_file(run)?;
        self.file.rewind()?;
        io::copy(&mut self.file, &mut copy)?;
        self.file = copy;
        self.board = None;
        self.moved_to(run);
        Ok(())
    }

    /// A figure that is not finite is written as null.
    pub fn add_step(
        &mut self,
        step: u64,
        report: &StepReport,
        seconds: f64,
        matrix_rate: Option<f64>,
        tell: Tell,
    ) {
        let mut line = json!({
            "step": step,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": report.learning_rate,
            "tokens": report.tokens,
            "target_tokens": report.target_tokens,
            "seconds": seconds,
        });
        for (name, figure) in report.rewards.fields("") {
            line[name] = figure;
        }
        if let Some(rate) = matrix_rate {
            line["matrix_share"] = (report.flops / seconds / rate).into();
        }
        if let Some(scale) = report.loss_scale {
            line["loss_scale"] = scale.into();
        }
        if report.skipped {
            line["skipped"] = true.into();
        }
        self.add(&line, tell);
    }

    pub fn add_evaluation(&mut self, step: u64, evaluation: &Evaluation, tell: Tell) {
        let fields = [("step".into(), step.into())].into_iter().chain(evaluation.fields());
        self.add(&Value::Object(fields.collect()), tell);
    }

    /// Brings the disk up to date, if it can.
    pub fn sync(&mut self, tell: Tell) {
        let synced = self.flush().and_then(|()| self.file.sync_all());
        self.note(METRICS, synced, tell);
        if self.board.is_none() && self.waiting.is_empty() {
            let made = board(&self.run, &self.history).map(|made| self.board = Some(made));
            self.note(EVENTS, made, tell);
        }
    }

    fn add(&mut self, line: &Value, tell: Tell) {
        self.history.add(line);
        self.waiting += &format!("{line}\n");
        let flushed = self.flush();
        self.note(METRICS, flushed, tell);
        if let Some(mut board) = self.board.take() {
            let added = board.add(line).map(|()| self.board = Some(board));
            self.note(EVENTS, added, tell);
        }
    }

    /// Writes over whatever a failed write left.
    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(self.waiting.as_bytes(), self.written)?;
        self.written += self.waiting.len() as u64;
        self.waiting.clear();
        Ok(())
    }

    fn note(&mut self, name: &str, outcome: io::Result<()>, tell: Tell) {
        match outcome {
            Ok(()) => self.is_failing &= !self.waiting.is_empty() || self.board.is_none(),
            Err(_) if self.is_failing => {}
            Err(cause) => {
                self.is_failing = true;
                let problem =
                    &format!("{}; training goes on", unwritable(&self.run.join(name), &cause));
                tell(Event::Warning { problem, help: MEND_THE_DISK });
            }
        }
    }
}

fn open_file(run: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(run.join(METRICS))
}

/// TensorBoard's events, written anew from the file's lines.
fn board(run: &Path, history: &History) -> io::Result<Board> {
    let lines = read_metrics(run, u64::MAX)?.map_while(|read| Some(read.ok()?.0));
    Board::create(&run.join(EVENTS), lines, history.all_seconds())
}
