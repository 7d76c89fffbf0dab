//! A checkpoint with any adapter on top, checked and open for reading: what is merged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use half::bf16;
use rpipe_devices::{DType, Precision};
use rpipe_offload::{Disk, DiskOptions, DiskQueue, Notice};
use rpipe_schedules::WeightKind;

use super::Model;
use crate::adapters::files::{self, Adapter};
use crate::adapters::lora::{self, Lora, Method, Tables};
use crate::arch::Architecture;
use crate::error::{Error, Result};
use crate::tensors::{Piece, Tensor};
use crate::weights::checkpoint::Checkpoint;
use crate::weights::encoding::{StoredTensor, locate};
use crate::weights::layout::FileLayout;
use crate::weights::ngram_tables::NgramTables;
use crate::weights::source::{WeightSource, Weights};

const OTHER_BASE: &str = "name the model that the adapter was trained on, with --base";

/// A model's weights as training left them.
pub struct LoadedModel {
    pub(crate) model: Arc<Model>,
    /// The base checkpoint's tensors.
    pub(crate) stored: BTreeMap<String, StoredTensor>,
    /// Those of them that the model quantises.
    quantized: BTreeSet<String>,
    /// Whether a published checkpoint's quantised values are read as their own code widens them.
    pub(crate) widens_to_bf16: bool,
    base: WeightSource,
    adapter: Option<WeightSource>,
    disk: Disk,
    queue: DiskQueue,
}

impl LoadedModel {
    /// The structure of a model with `adapter`. It needs no weights, so a misfit is found early.
    pub fn structure(
        arch: Architecture,
        adapter: Option<&Adapter>,
        precision: Precision,
    ) -> Result<Model> {
        let Some(adapter) = adapter else {
            return Model::new(arch, Method::Frozen)?.in_precision(precision);
        };
        adapter.check_vocabulary(arch.vocabulary)?;
        // Here its tables are only read, in place of the base model's.
        let method = Method::Lora(Lora { tables: Tables::default(), ..adapter.lora() });
        let model = Model::new(arch, method).map_err(|error| {
            Error::setup(format!("the adapter is not for this model: {error}"), OTHER_BASE)
        })?;
        model.in_precision(precision)
    }

    /// Refuses tensors that do not fit `model`, which is the [`LoadedModel::structure`] for `adapter`.
    pub fn open(model: Model, base: Checkpoint, adapter: Option<Adapter>) -> Result<Self> {
        let stored = base.tensors.clone();
        let base = Weights::Checkpoint(base);
        Self::check(&model, &base, adapter.as_ref())?;
        let disk = Disk::new(DiskOptions::default());
        let adapter = adapter.map(|adapter| files::open_source(&adapter.tensors, &disk));
        let names = model.packed().filter(|_| model.quantizes()).flat_map(|tensor| {
            let whole = tensor.part.as_ref().map(|part| part.whole.name.clone());
            whole.into_iter().chain([tensor.name.clone()])
        });
        Ok(Self {
            quantized: names.collect(),
            widens_to_bf16: false,
            base: WeightSource::open(&base, Some(model.architecture()), &disk)?,
            adapter: adapter.transpose()?,
            queue: disk.queue()?,
            model: Arc::new(model),
            stored,
            disk,
        })
    }

    pub(crate) fn check(model: &Model, base: &Weights, adapter: Option<&Adapter>) -> Result<()> {
        model.check(base, None)?;
        adapter.iter().try_for_each(|adapter| check(model, &adapter.tensors))?;
        match (adapter, base) {
            // PEFT would load that copy into the embedding too.
            (Some(adapter), Weights::Checkpoint(base)) if model.architecture().head.is_tied => {
                adapter.check_frozen_head(base, &model.architecture().names)
            }
            _ => Ok(()),
        }
    }

    /// What has come up since the last call, such as a slower way of reading the disk.
    pub fn notices(&self) -> Vec<Notice> {
        self.disk.notices()
    }

    pub(crate) fn ngram_tables(&self) -> &NgramTables {
        &self.base.ngrams
    }

    /// That of the base checkpoint.
    pub(crate) fn layout(&self) -> Arc<FileLayout> {
        Arc::clone(&self.base.layout)
    }

    /// Whether the adapter holds either of the two tables whole.
    pub(crate) fn replaces_a_table(&self) -> bool {
        let names = self.model.architecture().names;
        [names.head, names.embedding].iter().any(|name| self.is_adapters(&Piece::of(name, 0..0, 0)))
    }

    fn is_adapters(&self, piece: &Piece) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.has(piece))
    }

    /// Reads pieces of the model's tensors, or the adapter's. As in PEFT, a table that the adapter
    /// replaces is no longer tied to the other.
    pub(crate) fn read(&mut self, pieces: &[Piece], out: &mut [u8], dtype: DType) -> Result<()> {
        let (of_adapter, of_base): (Vec<_>, Vec<_>) =
            pieces.iter().cloned().partition(|piece| self.is_adapters(piece));
        let (quantized, of_base): (Vec<_>, Vec<_>) =
            of_base.into_iter().partition(|piece| self.quantized.contains(piece.name));
        for (piece, packing) in quantized.iter().zip(self.model.packing().into_iter().cycle()) {
            let out = &mut out[piece.at * dtype.size()..][..piece.elements.len() * dtype.size()];
            dtype.encode(&self.base.read_rounded(&mut self.queue, piece, packing)?, out);
        }
        for (source, pieces) in [(Some(&self.base), &of_base), (self.adapter.as_ref(), &of_adapter)]
        {
            if let Some(source) = source.filter(|_| !pieces.is_empty()) {
                source.read(&mut self.queue, pieces, out, dtype)?;
            }
        }
        let is_published = |piece: &&Piece| {
            locate(&self.stored, piece.name, piece.part).is_some_and(|it| it.0.encoding.is_some())
        };
        if self.widens_to_bf16 && dtype == DType::F32 {
            let all: &mut [f32] = bytemuck::cast_slice_mut(out);
            for piece in of_base.iter().filter(is_published) {
                for value in &mut all[piece.at..][..piece.elements.len()] {
                    *value = bf16::from_f32(*value).to_f32();
                }
            }
        }
        pieces.iter().try_for_each(|piece| self.read_token_rows(piece, out, dtype))
    }

    /// The adapter's rows for some tokens, as far as they lie in a `piece` of a table.
    fn read_token_rows(&mut self, piece: &Piece, out: &mut [u8], dtype: DType) -> Result<()> {
        let arch = self.model.architecture();
        let rows = self.model.lora().and_then(|lora| lora.token_rows.as_ref());
        let name = rows.and_then(|rows| rows.tensor_of(arch, piece.name));
        let (Some(rows), Some(name), Some(adapter)) = (rows, name, &self.adapter) else {
            return Ok(());
        };
        let width = arch.hidden;
        let overlap = |(row, id): (usize, &u32)| {
            let first = *id as usize * width;
            let from = first.max(piece.elements.start);
            let to = (first + width).min(piece.elements.end);
            (from < to).then(|| {
                let start = row * width + from - first;
                Piece::of(&name, start..start + to - from, piece.at + from - piece.elements.start)
            })
        };
        let pieces = Vec::from_iter(rows.ids.iter().enumerate().filter_map(overlap));
        adapter.read(&mut self.queue, &pieces, out, dtype)
    }
}

/// Refuses an adapter that does not fit. It may hold whole any base tensor that is not packed.
fn check(model: &Model, adapter: &Checkpoint) -> Result<()> {
    let trained = model.buffers(WeightKind::Trained).flat_map(|buffer| &buffer.list);
    let plain = model
        .buffers(WeightKind::Frozen)
        .flat_map(|buffer| buffer.overlaps(0..buffer.first_packed(), 0))
        .map(|(tensor, _)| tensor);
    let arch = model.architecture();
    let embedding = Tensor::alone(arch.names.embedding, vec![arch.vocabulary, arch.hidden]);
    let whole = plain
        .chain([&embedding])
        .map(|own| Tensor { name: lora::whole_name(&own.name), ..own.clone() });
    let whole = Vec::from_iter(whole.filter(|tensor| adapter.holds(&tensor.name)));
    adapter.check(trained.chain(&whole), |_| false, OTHER_BASE)
}
