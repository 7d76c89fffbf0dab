//! The metrics as an event file: a TFRecord of `tensorflow.Event` messages, with scalars alone.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::saved::history::tokens_per_second;

/// Each field's tag, which is transformers' or TRL's wherever they have one.
const TAGS: [(&str, &str); 18] = [
    ("loss", "train/loss"),
    ("grad_norm", "train/grad_norm"),
    ("learning_rate", "train/learning_rate"),
    ("loss_scale", "train/loss_scale"),
    ("matrix_share", "train/matrix_share"),
    ("eval_loss", "eval/loss"),
    ("eval_perplexity", "eval/perplexity"),
    ("eval_accuracy", "eval/accuracy"),
    ("eval_seconds", "eval/runtime"),
    ("reward", "train/reward"),
    ("reward_std", "train/reward_std"),
    ("reward_margin", "train/rewards/margins"),
    ("reward_accuracy", "train/rewards/accuracies"),
    ("completion_tokens", "train/completions/mean_length"),
    ("equal_groups", "train/frac_reward_zero_std"),
    ("eval_reward", "eval/reward"),
    ("eval_reward_margin", "eval/rewards/margins"),
    ("eval_reward_accuracy", "eval/rewards/accuracies"),
];

/// An event file that is being written.
pub(crate) struct Board(File);

impl Board {
    /// Writes the file anew from the metrics so far, which took `seconds`. TensorBoard wants
    /// `tfevents` in its name.
    ///
    /// A file that is there is rewritten in place, and each line takes the bytes that it took
    /// before, so a TensorBoard that was following a run also follows its resumption.
    pub(crate) fn create(
        path: &Path,
        lines: impl IntoIterator<Item = Value>,
        seconds: f64,
    ) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = BufWriter::new(File::create(path)?);
        // Lines hold only durations, so their times are counted back from now.
        let mut time = now() - seconds;
        file.write_all(&record(&[wall_time(time), nested(3, b"brain.Event:2")].concat()))?;
        for line in lines {
            time += duration(&line);
            file.write_all(&event(&line, time).unwrap_or_default())?;
        }
        Ok(Self(file.into_inner()?))
    }

    /// Appends a line of `metrics.jsonl`, which TensorBoard can read at once.
    pub(crate) fn add(&mut self, line: &Value) -> io::Result<()> {
        self.0.write_all(&event(line, now()).unwrap_or_default())
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn duration(line: &Value) -> f64 {
    line["seconds"].as_f64().or(line["eval_seconds"].as_f64()).unwrap_or(0.0)
}

/// A line's record, if it has a step. A null figure is NaN, which TensorBoard marks on its curve.
fn event(line: &Value, time: f64) -> Option<Vec<u8>> {
    let step = line["step"].as_u64()?;
    let given = TAGS.into_iter().filter_map(|(key, tag)| Some((tag, line.get(key)?.as_f64())));
    let speed = line.get("tokens").map(|_| ("train/tokens_per_second", tokens_per_second(line)));
    // Summary { 1: repeated Value { 1: tag, 2: simple_value } }
    let summary = Vec::from_iter(given.chain(speed).flat_map(|(tag, figure)| {
        let figure = (figure.unwrap_or(f64::NAN) as f32).to_le_bytes();
        nested(1, &[nested(1, tag.as_bytes()), field(2, Wire::Fixed32, &figure)].concat())
    }));
    // Event { 1: wall_time, 2: step, 3: file_version, 5: summary }
    let step = field(2, Wire::Varint, &varint(step));
    Some(record(&[wall_time(time), step, nested(5, &summary)].concat()))
}

fn wall_time(seconds: f64) -> Vec<u8> {
    field(1, Wire::Fixed64, &seconds.to_le_bytes())
}

/// How protobuf lays out a field.
enum Wire {
    Varint = 0,
    Fixed64 = 1,
    Counted = 2,
    Fixed32 = 5,
}

fn field(number: u8, wire: Wire, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | wire as u8], bytes].concat()
}

/// A string or a message.
fn nested(number: u8, bytes: &[u8]) -> Vec<u8> {
    field(number, Wire::Counted, &[&varint(bytes.len() as u64), bytes].concat())
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// The length and the data, each followed by its masked CRC-32C.
fn record(data: &[u8]) -> Vec<u8> {
    static CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    let check =
        |bytes| CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &check(&length), data, &check(data)].concat()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each record's data after its wall time, and that time.
    fn events(path: &Path) -> (Vec<Vec<u8>>, Vec<f64>) {
        let bytes = fs::read(path).unwrap();
        let mut rest = &bytes[..];
        let next = || {
            let data = &rest.get(12..)?[..u64::from_le_bytes(*rest.first_chunk()?) as usize];
            rest = rest.strip_prefix(&record(data)[..]).unwrap();
            Some((data[9..].to_vec(), f64::from_le_bytes(data[1..9].try_into().unwrap())))
        };
        std::iter::from_fn(next).unzip()
    }

    #[test]
    fn a_record_is_the_one_that_tensorboard_writes() {
        // From the `Event` and the `RecordWriter` of the tensorboard package, for the same scalars.
        let expected = "39000000000000008b0737f1090000000065cdcd4110ac022a2b0a110a0a747261696e2f6c6f\
                        7373150000c03f0a160a0f747261696e2f677261645f6e6f726d150000c07f28128e58";
        let line = json!({ "step": 300, "loss": 1.5, "grad_norm": null, "skipped": true });
        let found = event(&line, 1e9).unwrap();
        assert_eq!(String::from_iter(found.iter().map(|byte| format!("{byte:02x}"))), expected);
    }

    #[test]
    fn a_resumed_run_has_the_events_of_an_unbroken_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tensorboard/events.out.tfevents.rpipe");
        let lines = [
            json!({ "step": 0, "eval_loss": 2.0, "eval_seconds": 3.0 }),
            json!({ "step": 1, "loss": 2.5, "tokens": 64, "seconds": 10.0 }),
            json!({ "step": 2, "loss": null, "tokens": 64, "seconds": 0.0 }),
        ];
        let mut board = Board::create(&path, [], 0.0).unwrap();
        for (count, line) in (2..).zip(&lines) {
            board.add(line).unwrap();
            assert_eq!(events(&path).0.len(), count, "nothing waits in a buffer");
        }
        board.add(&json!("no step")).unwrap();
        let (unbroken, _) = events(&path);

        Board::create(&path, lines[..2].to_vec(), 13.0).unwrap().add(&lines[2]).unwrap();
        let (resumed, times) = events(&path);
        assert_eq!(resumed, unbroken);
        assert_eq!([1, 2].map(|at| (times[at] - times[at - 1]).round()), [3.0, 10.0]);
    }
}
