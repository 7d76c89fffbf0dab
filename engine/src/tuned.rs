//! A checkpoint with any adapter on top, checked and open for reading: what is run or merged.

use std::collections::BTreeMap;

use rpipe_devices::DType;
use rpipe_offload::{Disk, DiskOptions, Notice, Queue};
use rpipe_schedules::Kind;

use crate::checkpoint::Stored;
use crate::model::{EMBEDDING, HEAD};
use crate::source::{Piece, Source};
use crate::tensors::Tensor;
use crate::{
    Adapter, Checkpoint, Error, Lora, Method, Model, ModelConfig, Precision, Result, Weights,
};

/// What PEFT puts before the name of a base tensor that an adapter holds whole.
const WHOLE: &str = "base_model.model.";
const OTHER_BASE: &str = "name the model that the adapter was trained on, with --base";

/// A model's weights as training left them.
pub struct Tuned {
    pub(crate) model: Model,
    /// The base checkpoint's tensors.
    pub(crate) stored: BTreeMap<String, Stored>,
    base: Source,
    adapter: Option<Source>,
    /// The base tensors that the adapter replaces, each with its name there.
    replaced: BTreeMap<String, String>,
    disk: Disk,
    queue: Queue,
}

impl Tuned {
    /// The structure of a model with `adapter`. It needs no weights, so a misfit is found early.
    pub fn structure(
        config: ModelConfig,
        adapter: Option<&Adapter>,
        precision: Precision,
    ) -> Result<Model> {
        let method = adapter.map_or(Method::Full, |Adapter { rank, alpha, targets, .. }| {
            Method::Lora(Lora {
                rank: *rank,
                alpha: *alpha,
                dropout: 0.0,
                targets: targets.clone(),
            })
        });
        let model = Model::new(config, method).map_err(|error| {
            Error::setup(format!("the adapter is not for this model: {error}"), OTHER_BASE)
        })?;
        model.in_precision(precision)
    }

    /// Refuses tensors that do not fit `model`, which is the [`Tuned::structure`] for `adapter`.
    pub fn open(model: Model, base: Checkpoint, adapter: Option<Adapter>) -> Result<Self> {
        let (stored, base) = (base.tensors.clone(), Weights::Checkpoint(base));
        model.check(&base, None)?;
        let adapter = adapter.map(|adapter| adapter.tensors);
        let replaced = adapter.as_ref().map(|adapter| check(&model, adapter)).transpose()?;
        let disk = Disk::new(DiskOptions::default());
        let adapter = adapter.map(|files| Source::open(&Weights::Checkpoint(files), false, &disk));
        Ok(Self {
            base: Source::open(&base, model.config().tied_head, &disk)?,
            adapter: adapter.transpose()?,
            replaced: replaced.unwrap_or_default(),
            queue: disk.queue()?,
            model,
            stored,
            disk,
        })
    }

    /// What has come up since the last call, such as a slower way of reading the disk.
    pub fn notices(&self) -> Vec<Notice> {
        self.disk.notices()
    }

    /// Whether the adapter holds either of the two tables whole.
    pub(crate) fn replaces_a_table(&self) -> bool {
        [HEAD, EMBEDDING].iter().any(|name| self.replaced.contains_key(*name))
    }

    /// Reads pieces of the model's tensors, or the adapter's. As in PEFT, a table that the adapter
    /// replaces is no longer tied to the other.
    pub(crate) fn read(&mut self, pieces: &[Piece], out: &mut [u8], dtype: DType) -> Result<()> {
        let (mut of_base, mut of_adapter) = (Vec::new(), Vec::new());
        for piece in pieces {
            match self.replaced.get(piece.name) {
                Some(name) => of_adapter.push(Piece { name, ..piece.clone() }),
                None if piece.name.starts_with(WHOLE) => of_adapter.push(piece.clone()),
                None => of_base.push(piece.clone()),
            }
        }
        for (source, pieces) in [(Some(&self.base), of_base), (self.adapter.as_ref(), of_adapter)] {
            if let Some(source) = source.filter(|_| !pieces.is_empty()) {
                source.read(&mut self.queue, &pieces, out, dtype)?;
            }
        }
        Ok(())
    }
}

/// Refuses an adapter that does not fit, and finds the tensors that it holds whole.
fn check(model: &Model, adapter: &Checkpoint) -> Result<BTreeMap<String, String>> {
    let all = |kind| (0..=model.units.len()).flat_map(move |unit| &model.tensors(kind, unit).list);
    let (names, whole): (Vec<_>, Vec<_>) = all(Kind::Frozen)
        .map(|own| {
            (own.name.clone(), Tensor { name: format!("{WHOLE}{}", own.name), ..own.clone() })
        })
        .filter(|(_, tensor)| adapter.tensors.contains_key(&tensor.name))
        .unzip();
    adapter.check(all(Kind::Trained).chain(&whole), |_| false, OTHER_BASE)?;
    Ok(names.into_iter().zip(whole.into_iter().map(|tensor| tensor.name)).collect())
}
