//! Progress on stderr: bars on a terminal, and plain lines anywhere else.

use std::path::Path;
use std::time::Duration;

use indicatif::{FormattedDuration, HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use rpipe::{Event, StepReport};

use super::failure::{message, tell};

/// Work on more bytes than this gets a line where there is no bar.
const LONG_WORK_BYTES: u64 = 8 << 30;

/// A bar that is hidden unless stderr is a terminal.
fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(length)
        .with_style(style.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear)
}

/// Downloads, tokenising, evaluation and warnings.
#[derive(Default)]
pub struct Preparing {
    bar: Option<ProgressBar>,
}

impl Preparing {
    pub fn show(&mut self, event: Event) {
        match event {
            Event::Download { file, done, total, .. } => {
                self.bar.take_if(|bar| bar.message() != file);
                let bar = self.bar.get_or_insert_with(|| {
                    let template =
                        "{msg} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
                    let bar = bar(total.unwrap_or(0), template).with_message(file.to_owned());
                    if bar.is_hidden() {
                        let size = total.map(|total| format!(" ({})", HumanBytes(total)));
                        tell(&format!("downloading {file}{}", size.unwrap_or_default()));
                    }
                    bar
                });
                bar.set_position(done);
            }
            Event::Digesting { done, total, .. } => {
                self.show_bytes("hashing the weights", done, total)
            }
            Event::Merging { done, total, .. } => self.show_bytes("merging", done, total),
            Event::Saved { checkpoint, seconds, .. } => tell(&saved(checkpoint, seconds)),
            Event::Tokenising { rows, .. } => {
                self.bar.take_if(|bar| !bar.message().is_empty());
                let template = "tokenising: {human_pos} rows in {elapsed}";
                self.bar.get_or_insert_with(|| bar(0, template)).set_position(rows as u64);
            }
            Event::Evaluating { done, total, .. } => {
                self.bar.take_if(|bar| bar.message() != "evaluating");
                let template = "{msg} [{wide_bar}] {pos}/{len} rows, {eta} left";
                let new = || bar(total as u64, template).with_message("evaluating");
                self.bar.get_or_insert_with(new).set_position(done as u64);
            }
            Event::ScoringReference { done, total, .. } => {
                const WORK: &str = "scoring the reference";
                self.bar.take_if(|bar| bar.message() != WORK);
                let new = || {
                    bar(total as u64, "{msg} [{wide_bar}] {pos}/{len} batches, {eta} left")
                        .with_message(WORK)
                };
                let bar = self.bar.get_or_insert_with(new);
                if bar.is_hidden() && done == 0 {
                    tell(WORK);
                }
                bar.set_position(done as u64);
            }
            Event::Sampling { .. } => {
                self.clear();
                tell("answering a few held-out prompts for the report");
            }
            Event::Warning { problem, help, .. } => {
                self.clear();
                tell(&message("warning", problem, Some(help)));
            }
            _ => {}
        }
    }

    fn show_bytes(&mut self, work: &'static str, done: u64, total: u64) {
        self.bar.take_if(|bar| bar.message() != work);
        let bar = self.bar.get_or_insert_with(|| {
            let bar = bar(total, "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left");
            if bar.is_hidden() && total > LONG_WORK_BYTES {
                tell(&format!("{work} ({})", HumanBytes(total)));
            }
            bar.with_message(work)
        });
        bar.set_position(done);
    }

    pub fn clear(&mut self) {
        self.bar = None;
    }
}

/// Steps, with their loss, the speed and the time left.
pub struct Training {
    bar: ProgressBar,
    steps: u64,
    /// How many of them this has shown.
    shown: u64,
    skipped: u64,
    tokens: usize,
    flops: f64,
    matrix_rate: Option<f64>,
    seconds: f64,
    /// The name of the figure that sums a run up, and its first and last values.
    headline: &'static str,
    first: Option<f64>,
    last: Option<f64>,
}

impl Training {
    pub fn start(done: u64, steps: u64, matrix_rate: Option<f64>) -> Self {
        let bar = bar(steps, "step {pos}/{len} [{wide_bar}] {msg}").with_position(done);
        bar.tick();
        Self {
            bar,
            steps,
            shown: 0,
            skipped: 0,
            tokens: 0,
            flops: 0.0,
            matrix_rate,
            seconds: 0.0,
            headline: "loss",
            first: None,
            last: None,
        }
    }

    pub fn show(&mut self, event: Event) {
        let line = match event {
            Event::Stepped { step, report, seconds, .. } => {
                return self.step(step, report, seconds);
            }
            Event::Warning { problem, help, .. } => message("warning", problem, Some(help)),
            Event::Evaluating { done, total, .. } => {
                return self.bar.set_message(format!("evaluating: {done}/{total} rows"));
            }
            Event::Evaluated { step, evaluation, .. } => {
                self.bar.set_message("");
                match step {
                    0 => format!("before training: {evaluation}"),
                    _ => format!("after step {step}: {evaluation}"),
                }
            }
            Event::Saved { checkpoint, seconds, .. } => saved(checkpoint, seconds),
            _ => return,
        };
        self.bar.suspend(|| tell(&line));
    }

    fn step(&mut self, step: u64, report: &StepReport, seconds: f64) {
        self.shown += 1;
        self.tokens += report.tokens;
        self.flops += report.flops;
        self.seconds += seconds;
        // GRPO's loss says nothing of how it goes.
        self.headline = if report.rewards.reward.is_some() { "reward" } else { "loss" };
        self.last = Some(report.rewards.reward.unwrap_or(report.loss));
        self.first = self.first.or(self.last);
        self.skipped += u64::from(report.skipped);
        let left = clock(self.seconds / self.shown as f64 * (self.steps - step) as f64);
        let status = format!(
            "loss {:.4}{}, {:.0} tokens/s, {left} left",
            report.loss,
            report.rewards,
            self.rate()
        );
        if self.bar.is_hidden() {
            tell(&format!("step {step}/{}: {status}", self.steps));
        }
        self.bar.set_message(status);
        self.bar.set_position(step);
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        if let Some((first, last)) = self.first.zip(self.last) {
            let time = clock(self.seconds);
            let rate = self.rate();
            tell(&format!(
                "done in {time} at {rate:.0} tokens/s; {} {first:.4} to {last:.4}",
                self.headline
            ));
        }
        if self.skipped > 0 {
            tell(&format!("{} of {} steps were skipped", self.skipped, self.shown));
        }
        if let Some(rate) = self.matrix_rate.filter(|_| self.shown > 0) {
            let own = self.flops / self.seconds;
            let share = 100.0 * own / rate;
            let [own, rate] = [own, rate].map(human_flops);
            tell(&format!(
                "model FLOPs utilisation {share:.0}%: {own}, against {rate} in a short matmul timing before the run"
            ));
        }
    }

    fn rate(&self) -> f64 {
        self.tokens as f64 / self.seconds
    }
}

fn saved(checkpoint: &Path, seconds: f64) -> String {
    format!("saved {} in {seconds:.2} s", checkpoint.display())
}

fn human_flops(per_second: f64) -> String {
    let (unit, name) = if per_second < 1e12 { (1e9, "GFLOP/s") } else { (1e12, "TFLOP/s") };
    format!("{:.1} {name}", per_second / unit)
}

fn clock(seconds: f64) -> FormattedDuration {
    FormattedDuration(Duration::from_secs(seconds.round() as u64))
}
