//! `metrics.jsonl`: a line for each step, once, however often the run is cut short.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::folder::unwritable;
use crate::StepReport;
use crate::error::Result;

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    /// How many steps' updates were left out.
    pub skipped: u64,
    pub last_loss_is_finite: bool,
}

impl Metrics {
    /// Opens or makes the file, and cuts off what follows the first `done` steps.
    pub fn open(path: &Path, done: u64) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let mut metrics = Self { path: path.into(), file, skipped: 0, last_loss_is_finite: true };
        let (mut reader, mut text, mut kept) = (BufReader::new(File::open(path)?), Vec::new(), 0);
        while done > 0 && reader.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            // What a power failure tears lies after the last checkpoint.
            let line: Value = serde_json::from_slice(&text).unwrap_or_default();
            if line["step"].as_u64().map_or(text.contains(&0), |step| step > done) {
                break;
            }
            metrics.note(&line);
            kept += std::mem::take(&mut text).len() as u64;
        }
        metrics.file.set_len(kept)?;
        Ok(metrics)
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

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(|cause| unwritable(&self.path, &cause))
    }

    fn add(&mut self, line: &Value) -> Result<()> {
        self.note(line);
        let written = self.file.write_all(format!("{line}\n").as_bytes());
        written.map_err(|cause| unwritable(&self.path, &cause).and_then_try(super::RESUME))
    }

    fn note(&mut self, line: &Value) {
        if let Some(loss) = line.get("loss") {
            self.skipped += u64::from(line["skipped"] == true);
            self.last_loss_is_finite = loss.is_number();
        }
    }
}
