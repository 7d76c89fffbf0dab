//! `[data]`.

use crate::Result;
use crate::recipe::key::{COUNT, Key, Rival, number, set, set_some, table, text, whole};
use crate::recipe::sources::{Columns, DataSource, Eval, Origin, Source};
use crate::recipe::values::{Length, Objective, Overlap, TooLong, TrainOn};
use crate::toml_file::Setting;

/// The length of random rows, and of the pieces of a document, with no `data.max_length`.
const USUAL_LENGTH: usize = 2048;

/// The `[data]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct DataSection {
    /// The training rows.
    pub train: DataSource,
    /// The held-out rows: `eval` or `eval_share`.
    pub eval: Option<Eval>,
    /// Chooses the rows of `eval_share`; see [`DataSection::split_seed`].
    pub split_seed: Option<u64>,
    /// See [`DataSection::eval_overlap`].
    pub eval_overlap: Option<Overlap>,
    /// The fields of a row that the user has named, by what they hold.
    pub columns: Columns,
    /// The system prompt of chats that have none.
    pub system: Option<String>,
    /// The most tokens in one example; see [`DataSection::row_limit`] and [`DataSection::piece_length`].
    pub max_length: Option<usize>,
    /// What becomes of a longer row.
    pub too_long: TooLong,
    /// Which tokens are loss tokens.
    pub train_on: TrainOn,
    /// Whether each epoch has an order of its own, rather than the files'.
    pub shuffle: bool,
}

impl DataSection {
    /// The most tokens of a row that is no document, for a model with this `context`.
    pub fn row_limit(&self, context: usize) -> usize {
        self.max_length.unwrap_or(context.max(USUAL_LENGTH))
    }

    /// The tokens in each piece of a document, and in each random row.
    pub fn piece_length(&self) -> usize {
        self.max_length.unwrap_or(USUAL_LENGTH)
    }

    /// Those of `train`, and then those of `eval`.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        let train = if let DataSource::Sources(all) = &self.train { &all[..] } else { &[] };
        let eval = if let Some(Eval::Sources(all)) = &self.eval { &all[..] } else { &[] };
        train.iter().chain(eval)
    }

    /// The name and the revision of each of [`DataSection::sources`] that is on the hub.
    pub(crate) fn hub_revisions(&mut self) -> impl Iterator<Item = (&str, &mut String)> {
        let train =
            if let DataSource::Sources(all) = &mut self.train { &mut all[..] } else { &mut [] };
        let eval =
            if let Some(Eval::Sources(all)) = &mut self.eval { &mut all[..] } else { &mut [] };
        train.iter_mut().chain(eval).filter_map(|source| match &mut source.origin {
            Origin::Hub { name, revision } => Some((name.as_str(), revision)),
            Origin::Path(_) => None,
        })
    }

    /// The seed of the split, or its default.
    pub fn split_seed(&self) -> u64 {
        self.split_seed.unwrap_or(42)
    }

    /// Whether `eval` names the very files of `train`.
    pub fn evaluates_on_training_files(&self) -> bool {
        let (DataSource::Sources(train), Some(Eval::Sources(eval))) = (&self.train, &self.eval)
        else {
            return false;
        };
        // With no split named, the two keys take different ones of a data set.
        let is_settled = |source: &Source| {
            source.split.is_some() || matches!(&source.origin, Origin::Path(path) if !path.is_dir())
        };
        train == eval && train.iter().all(is_settled)
    }

    /// What becomes of held-out rows that are also trained on. They are left out, unless they are
    /// all that was asked for.
    pub fn eval_overlap(&self) -> Overlap {
        let usual = if self.evaluates_on_training_files() { Overlap::Keep } else { Overlap::Drop };
        self.eval_overlap.unwrap_or(usual)
    }
}

impl Default for DataSection {
    fn default() -> Self {
        Self {
            train: DataSource::Sources(Vec::new()),
            eval: None,
            split_seed: None,
            eval_overlap: None,
            columns: Columns::default(),
            system: None,
            max_length: None,
            too_long: TooLong::Truncate,
            train_on: TrainOn::Responses,
            shuffle: true,
        }
    }
}

pub(super) const KEYS: &[Key<DataSection>] = &[
    Key {
        name: "train",
        other_names: &[
            "data",
            "dataset",
            "datasets",
            "dataset_name",
            "data_files",
            "train_file",
            "train_dataset",
        ],
        read: |data, setting| set(&mut data.train, training_rows(setting)),
        write: |data| match &data.train {
            DataSource::Random => text("random"),
            DataSource::App => text("app"),
            DataSource::Sources(sources) => Some(Source::list_to_toml(sources)),
        },
        check: |data, setting, job| {
            if data.train == DataSource::App && matches!(job.length, Length::Epochs(_)) {
                let help = "set train.steps, which the plan and the learning rate's curve go by";
                return Err(setting.error("is \"app\", whose rows have no epochs", help));
            }
            let is_supervised = job.objective == Objective::Sft;
            let suits = match data.train {
                DataSource::Random => is_supervised,
                DataSource::App => is_supervised || job.objective == Objective::Grpo,
                DataSource::Sources(_) => true,
            };
            if !suits {
                let fault = format!("has no rows for train.objective = \"{}\"", job.objective);
                return Err(
                    setting.error(&fault, "set it to a data file, or remove train.objective")
                );
            }
            Ok(())
        },
        if_missing: Some("under [data], set train to a data file"),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "eval",
        other_names: &["eval_dataset", "test_datasets", "validation_file"],
        read: |data, setting| set_some(&mut data.eval, held_out_sources(setting)),
        write: |data| match &data.eval {
            Some(Eval::Sources(sources)) => Some(Source::list_to_toml(sources)),
            _ => None,
        },
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "eval_share",
        other_names: &["val_set_size", "val_size"],
        read: |data, setting| set_some(&mut data.eval, held_out_share(setting, &data.train)),
        write: |data| match data.eval {
            Some(Eval::Share(share)) => number(share),
            _ => None,
        },
        rival: Some(Rival::ConflictsWith("eval")),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "split_seed",
        read: |data, setting| set_some(&mut data.split_seed, setting.whole(0..=i64::MAX)),
        write: |data| whole(data.split_seed()),
        ..Key::PLAIN
    },
    Key {
        name: "eval_overlap",
        read: |data, setting| set_some(&mut data.eval_overlap, setting.choice()),
        write: |data| data.eval_overlap.and_then(text),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "columns",
        other_names: &["dataset_text_field", "field_messages"],
        read: |data, setting| set(&mut data.columns, Columns::read(setting)),
        write: |data| table(data.columns.to_toml()),
        is_table: true,
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "system",
        other_names: &["system_prompt", "default_system"],
        read: |data, setting| set_some(&mut data.system, setting.text()),
        write: |data| data.system.as_ref().and_then(text),
        ..Key::PLAIN
    },
    Key {
        name: "max_length",
        other_names: &[
            "cutoff_len",
            "sequence_len",
            "max_seq_length",
            "max_seq_len",
            "seq_len",
            "block_size",
        ],
        // One token predicts nothing.
        read: |data, setting| set_some(&mut data.max_length, setting.whole(2..=*COUNT.end())),
        write: |data| data.max_length.and_then(whole),
        ..Key::PLAIN
    },
    Key {
        name: "too_long",
        read: |data, setting| set(&mut data.too_long, setting.choice()),
        write: |data| text(data.too_long),
        ..Key::PLAIN
    },
    Key {
        name: "train_on",
        other_names: &[
            "train_on_inputs",
            "train_on_prompt",
            "assistant_only_loss",
            "completion_only_loss",
        ],
        read: |data, setting| set(&mut data.train_on, setting.choice()),
        write: |data| text(data.train_on),
        check: |data, setting, job| {
            if data.train_on == TrainOn::All && job.objective != Objective::Sft {
                return Err(setting.error("is only for supervised training", "remove it"));
            }
            Ok(())
        },
        ..Key::PLAIN
    },
    Key {
        name: "shuffle",
        read: |data, setting| set(&mut data.shuffle, setting.flag()),
        write: |data| Some(data.shuffle.into()),
        ..Key::PLAIN
    },
];

fn training_rows(setting: &Setting) -> Result<DataSource> {
    Ok(match setting.value.as_str() {
        Some("random") => DataSource::Random,
        Some("app") => DataSource::App,
        _ => DataSource::Sources(Source::list(setting)?),
    })
}

fn held_out_sources(setting: &Setting) -> Result<Eval> {
    if setting.value.is_float() {
        return Err(setting.error("is not a file", "to hold out a share, set data.eval_share"));
    }
    let sources = Source::list(setting)?;
    if sources.iter().any(|source| source.repeat != 1) {
        return Err(setting.error("has repeat, which is for training rows", "remove repeat"));
    }
    Ok(Eval::Sources(sources))
}

fn held_out_share(setting: &Setting, train: &DataSource) -> Result<Eval> {
    let word = match train {
        DataSource::App => "app",
        DataSource::Random => "random",
        DataSource::Sources(_) => {
            let wanted = "a number above 0 and below 1, such as 0.05";
            return setting.number(wanted, |share| share > 0.0 && share < 1.0).map(Eval::Share);
        }
    };
    Err(setting.error(&format!("has no meaning, as data.train is {word:?}"), "remove it"))
}
