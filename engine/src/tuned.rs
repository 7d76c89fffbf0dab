//! A checkpoint with any adapter on top, checked and open for reading: what is run or merged.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rpipe_devices::DType;
use rpipe_offload::{Disk, DiskOptions, Notice, Queue};
use rpipe_schedules::Kind;

use crate::checkpoint::Stored;
use crate::model::{EMBEDDING, HEAD};
use crate::source::{Piece, Source};
use crate::tensors::Tensor;
use crate::{
    Adapter, Checkpoint, Error, Lora, Method, Model, ModelConfig, Precision, Result, Tables,
    Weights, lora,
};

const OTHER_BASE: &str = "name the model that the adapter was trained on, with --base";

/// A model's weights as training left them.
pub struct Tuned {
    pub(crate) model: Arc<Model>,
    /// The base checkpoint's tensors.
    pub(crate) stored: BTreeMap<String, Stored>,
    base: Source,
    adapter: Option<Source>,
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
        let Some(adapter) = adapter else {
            return Model::frozen_whole(config)?.in_precision(precision);
        };
        // Here its tables are only read, in place of the base model's.
        let method = Method::Lora(Lora { tables: Tables::default(), ..adapter.lora() });
        let model = Model::new(config, method).map_err(|error| {
            Error::setup(format!("the adapter is not for this model: {error}"), OTHER_BASE)
        })?;
        model.in_precision(precision)
    }

    /// Refuses tensors that do not fit `model`, which is the [`Tuned::structure`] for `adapter`.
    pub fn open(model: Model, base: Checkpoint, adapter: Option<Adapter>) -> Result<Self> {
        let (stored, base) = (base.tensors.clone(), Weights::Checkpoint(base));
        model.check(&base, None)?;
        adapter.iter().try_for_each(|adapter| check(&model, &adapter.tensors))?;
        let disk = Disk::new(DiskOptions::default());
        let adapter = adapter.map(|adapter| Source::of_files(&adapter.tensors, &disk));
        Ok(Self {
            base: Source::open(&base, model.config().tied_head, &disk)?,
            adapter: adapter.transpose()?,
            queue: disk.queue()?,
            model: Arc::new(model),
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
        [HEAD, EMBEDDING].iter().any(|name| self.is_adapters(&Piece::of(name, 0..0, 0)))
    }

    fn is_adapters(&self, piece: &Piece) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.has(piece))
    }

    /// Reads pieces of the model's tensors, or the adapter's. As in PEFT, a table that the adapter
    /// replaces is no longer tied to the other.
    pub(crate) fn read(&mut self, pieces: &[Piece], out: &mut [u8], dtype: DType) -> Result<()> {
        let (of_adapter, of_base): (Vec<_>, Vec<_>) =
            pieces.iter().cloned().partition(|piece| self.is_adapters(piece));
        for (source, pieces) in [(Some(&self.base), of_base), (self.adapter.as_ref(), of_adapter)] {
            if let Some(source) = source.filter(|_| !pieces.is_empty()) {
                source.read(&mut self.queue, &pieces, out, dtype)?;
            }
        }
        Ok(())
    }

    /// Fills `out` with some elements of a unit's buffer, which cut no run.
    pub(crate) fn read_buffer(
        &mut self,
        kind: Kind,
        unit: usize,
        elements: Range<usize>,
        out: &mut [u8],
    ) -> Result<()> {
        let (model, dtype) = (Arc::clone(&self.model), self.model.dtype());
        let tensors = model.tensors(kind, unit);
        let border = elements.end - tensors.packed_in(elements.clone());
        let (plain, runs) = out.split_at_mut((border - elements.start) * dtype.size());
        self.read(&Vec::from_iter(tensors.pieces(elements.start..border, 0)), plain, dtype)?;
        self.base.read_packed(&mut self.queue, tensors, border..elements.end, runs)
    }
}

/// Refuses an adapter that does not fit. It may hold whole any base tensor that is not packed.
fn check(model: &Model, adapter: &Checkpoint) -> Result<()> {
    let all = |kind| (0..=model.units.len()).flat_map(move |unit| &model.tensors(kind, unit).list);
    let plain = (0..=model.units.len()).flat_map(|unit| {
        let tensors = model.tensors(Kind::Frozen, unit);
        tensors.overlaps(0..tensors.first_packed(), 0).map(|(tensor, _)| tensor)
    });
    let whole = plain.map(|own| Tensor { name: lora::whole_name(&own.name), ..own.clone() });
    let whole = Vec::from_iter(whole.filter(|tensor| adapter.holds(&tensor.name)));
    adapter.check(all(Kind::Trained).chain(&whole), |_| false, OTHER_BASE)
}
