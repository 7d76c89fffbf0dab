//! A recipe's data, tokenised, with no device opened and no weight read.

use std::fmt;
use std::io::{self, Write};

use rpipe_recipes::{Counts, Dataset, Example, Loader, Preview, printable};

use crate::error::Result;
use crate::event::Event;
use crate::recipe::Recipe;
use crate::resolve::data;
use crate::resolve::source::ModelSource;

const NO_TARGET: i64 = -100;
const SAMPLES: usize = 3;
/// How many characters are shown at each end of a long stretch of a sample.
const SHOWN: usize = 400;

/// What a recipe will train on.
///
/// Its `Display` is for people, and its wording may change: counts, lengths, and a few examples with
/// their loss tokens in «marks». The alternate form, `{:#}`, has the loss tokens in a terminal's colour.
pub struct Data {
    dataset: Dataset,
    preview: Preview,
    max_length: Option<usize>,
}

impl Data {
    /// Fetches the model's small files, and reads the data as [`crate::Job::prepare`] does. It reads on
    /// past bad rows, so its error counts those of each kind, on lines of their own.
    pub fn new(recipe: &Recipe, mut observer: impl FnMut(Event)) -> Result<Self> {
        recipe.needs_rows()?;
        let source = ModelSource::open(&recipe.0, &mut observer)?;
        let loader = Loader { reads_past_bad_rows: true, ..Loader::from_env() };
        let dataset = data::load(&loader, &source, &mut observer)?;
        let preview = Preview::new(&source.recipe.model, source.folder.path())?;
        Ok(Self { dataset, preview, max_length: recipe.0.data.max_length })
    }

    /// Writes each training example, in file order, as a line of `{"input_ids", "labels"}`, with
    /// -100 outside the loss. Such a file can be trained on. A DPO pair is `{"chosen", "rejected"}`, each
    /// of that form, and a KTO example also has its `label`.
    pub fn write_json(&self, out: impl Write) -> io::Result<()> {
        write_lines(self.dataset.examples(), out)
    }

    /// The same for each held-out example.
    pub fn write_held_out_json(&self, out: impl Write) -> io::Result<()> {
        write_lines(self.dataset.held_out(), out)
    }

    fn describe_lengths(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut lengths = Vec::from_iter(self.dataset.lengths());
        lengths.sort_unstable();
        let [least, median, most, longest] =
            [0, 50, 95, 100].map(|percent| lengths[(lengths.len() - 1) * percent / 100]);
        let limit = self.max_length.map_or(String::new(), |it| format!("; max_length is {it}"));
        writeln!(
            f,
            "lengths   shortest {least}, median {median}, 95th percentile {most}, longest {longest}{limit}"
        )
    }

    fn describe_sample(
        &self,
        label: &str,
        index: usize,
        example: &Example,
        f: &mut fmt::Formatter,
    ) -> fmt::Result {
        let sides: &[&str] = match (example.detail.rejected_at, example.detail.is_desirable) {
            (Some(_), _) => &[", chosen", ", rejected"],
            (_, Some(true)) => &[", desirable"],
            (_, Some(false)) => &[", undesirable"],
            _ => &[""],
        };
        let mut all = example.clone().sequences().into_iter().zip(sides);
        all.try_for_each(|(it, side)| {
            self.describe_sequence(&format!("{label} {}{side}", index + 1), &it, f)
        })
    }

    fn describe_sequence(
        &self,
        label: &str,
        example: &Example,
        f: &mut fmt::Formatter,
    ) -> fmt::Result {
        let tokens = example.input_ids.len();
        let targets = example.target_tokens();
        writeln!(f, "\n\n{label}: {tokens} tokens, {targets} in the loss")?;
        for (text, is_target) in self.preview.stretches(example) {
            let (open, close) = match is_target {
                false => ("", ""),
                true if f.alternate() => ("\x1b[32m", "\x1b[0m"),
                true => ("«", "»"),
            };
            let lines = Vec::from_iter(shortened(&text).split('\n').map(printable));
            write!(f, "{open}{}{close}", lines.join("\n"))?;
        }
        Ok(())
    }
}

fn write_lines(examples: impl Iterator<Item = Example>, mut out: impl Write) -> io::Result<()> {
    #[derive(serde::Serialize)]
    struct Line {
        input_ids: Vec<u32>,
        labels: Vec<i64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        label: Option<bool>,
    }
    let line = |Example { input_ids, labels, detail }| {
        let labels = labels.iter().map(|id| id.map_or(NO_TARGET, i64::from)).collect();
        Line { input_ids, labels, label: detail.is_desirable }
    };
    for example in examples {
        match &Vec::from_iter(example.sequences().into_iter().map(line))[..] {
            [chosen, rejected] => serde_json::to_writer(
                &mut out,
                &serde_json::json!({ "chosen": chosen, "rejected": rejected }),
            ),
            lines => serde_json::to_writer(&mut out, &lines[0]),
        }?;
        out.write_all(b"\n")?;
    }
    out.flush()
}

/// The indices of a few of `count` examples, spread over them all.
fn samples(count: usize) -> impl Iterator<Item = usize> {
    let shown = count.min(SAMPLES);
    (0..shown).map(move |sample| sample * count / shown)
}

fn describe_counts(label: &str, counts: Counts, f: &mut fmt::Formatter) -> fmt::Result {
    let Counts { rows, examples, tokens, target_tokens, .. } = counts;
    let share = 100.0 * target_tokens as f64 / tokens as f64;
    writeln!(
        f,
        "{label:9} {rows} rows, {examples} examples, {tokens} tokens, {target_tokens} in the loss ({share:.0}%)"
    )?;
    let changes = [
        (counts.truncated, "truncated"),
        (counts.split, "cut into pieces"),
        (counts.dropped_too_long, "dropped as too long"),
        (counts.dropped_no_target, "dropped with no loss token"),
    ];
    let changes = changes.iter().filter(|(rows, _)| *rows > 0);
    let changes = Vec::from_iter(changes.map(|(rows, what)| format!("{rows} {what}")));
    if changes.is_empty() { Ok(()) } else { writeln!(f, "{:9} {}", "", changes.join(", ")) }
}

fn shortened(text: &str) -> String {
    let count = text.chars().count();
    if count <= 3 * SHOWN {
        return text.into();
    }
    let [start, end] =
        [0, count - SHOWN].map(|from| String::from_iter(text.chars().skip(from).take(SHOWN)));
    format!("{start}[... {} more characters ...]{end}", count - 2 * SHOWN)
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let dataset = &self.dataset;
        let outline = self.dataset.outline();
        describe_counts("train", outline.counts, f)?;
        match dataset.duplicates() {
            0 => {}
            1 => writeln!(f, "{:9} 1 duplicate of an earlier example", "")?,
            count => writeln!(f, "{:9} {count} duplicates of earlier examples", "")?,
        }
        if outline.held_out.examples > 0 {
            describe_counts("held out", outline.held_out, f)?;
        }
        self.describe_lengths(f)?;
        writeln!(
            f,
            "steps     {}, with {} in an epoch",
            dataset.steps(),
            dataset.steps_per_epoch()
        )?;
        write!(
            f,
            "loss      on the text {}",
            if f.alternate() { "in green" } else { "in «marks»" }
        )?;
        for index in samples(outline.counts.examples) {
            self.describe_sample("example", index, &dataset.example(index), f)?;
        }
        for index in samples(outline.held_out.examples) {
            self.describe_sample("held-out example", index, &dataset.held_out_example(index), f)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Data").field("counts", &self.dataset.counts()).finish_non_exhaustive()
    }
}
