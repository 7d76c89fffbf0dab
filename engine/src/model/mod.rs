//! A model as a chain of units.

pub mod assemble;
pub mod chain;
pub mod checks;
pub mod gguf;
pub mod loaded;
pub mod lookups;
pub mod merge;
pub mod quantized_cache;
pub mod targets;

use std::ops::Range;

use rpipe_devices::{DType, GateActivation, Needs, Packing, Precision};
use rpipe_schedules::{Clipping, Owner, TiedTable, WeightKind};

use self::lookups::TableLookup;
use crate::adapters::lora::{Lora, Method};
use crate::arch::names::TensorNames;
use crate::arch::{Architecture, Mixture};
use crate::batch::{self, Widths};
use crate::border::Carried;
use crate::families::names::is_spared_decay;
use crate::pass::Flops;
use crate::tensors::{Form, Tensor, Tensors};
use crate::units::residual;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;

/// A model's structure, with its adapter's. It holds no weights.
pub struct Model {
    /// There is none if its layers are an app's own.
    pub(crate) architecture: Option<Architecture>,
    pub(crate) widths: Widths,
    method: Method,
    precision: Precision,
    /// How rpipe itself quantises the frozen projections, if it does.
    quantize: Option<Packing>,
    pub(crate) units: Vec<Box<dyn Unit>>,
    /// For each unit.
    pub(crate) roles: Vec<UnitRole>,
    /// For each unit.
    border_widths: Vec<usize>,
    pub(crate) lookups: Vec<TableLookup>,
    /// Their tables, but for an embedding that is the head.
    host_tables: UnitWeights,
}

/// What a unit is, and of which layer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum UnitRole {
    /// Or any other mixer.
    Attention(usize),
    Mlp(usize),
    Router(usize),
    Experts(usize, Range<usize>),
    /// Any other part of a layer, or of none, by its name in messages.
    InLayer(usize, &'static str),
    InDecoder(&'static str),
    Head,
    /// An app's own layer, or its loss, by its name in messages.
    #[cfg_attr(not(feature = "burn"), expect(dead_code))]
    Own(String),
}

impl Model {
    /// A chain of an app's own units, in f32.
    #[cfg(feature = "burn")]
    pub(crate) fn of_units(chain: Vec<(UnitRole, Box<dyn Unit>)>, widths: Widths) -> Self {
        let (roles, units): (_, Vec<_>) = chain.into_iter().unzip();
        let method = Method::Full;
        let host_tables = UnitWeights::new(&method);
        let precision = Precision::F32;
        Self {
            architecture: None,
            border_widths: vec![widths.activation.width(); units.len()],
            widths,
            method,
            precision,
            quantize: None,
            units,
            roles,
            lookups: Vec::new(),
            host_tables,
        }
    }

    /// How its frozen projections are quantised, if any is: by its files, or by rpipe.
    pub fn packing(&self) -> Option<Packing> {
        self.units.iter().find_map(|unit| match unit.weights().frozen.form {
            Form::Quantized(packing) => Some(packing),
            _ => None,
        })
    }

    /// How many of its frozen weights are packed.
    pub fn packed_parameters(&self) -> usize {
        self.packed().map(|tensor| tensor.elements.len()).sum()
    }

    pub(crate) fn packed(&self) -> impl Iterator<Item = &Tensor> {
        self.units.iter().flat_map(|unit| unit.weights().frozen.packed())
    }

    /// Whether it is rpipe that quantises them.
    pub fn quantizes(&self) -> bool {
        self.quantize.is_some()
    }

    /// The form into which rpipe packs its frozen projections once, to keep them so.
    pub fn copy_packing(&self) -> Option<Packing> {
        let is_int8 = self.precision == Precision::Int8 && !self.is_full();
        self.quantize.or(is_int8.then_some(Packing::Int8))
    }

    /// How many times as many tokens a micro-batch has as one of its experts gets.
    pub(crate) fn sparsity(&self) -> f64 {
        self.mixture().map_or(1.0, |it| it.experts as f64 / it.choice.count as f64)
    }

    /// Whether any unit draws from a generator that the whole process shares.
    pub(crate) fn shares_generator(&self) -> bool {
        self.units.iter().any(|unit| unit.shares_generator())
    }

    pub(crate) fn mixture(&self) -> Option<&Mixture> {
        self.architecture.as_ref()?.mixture()
    }

    /// Its architecture. It must be a decoder.
    pub fn architecture(&self) -> &Architecture {
        self.architecture.as_ref().expect("an app's own layers have no config")
    }

    /// What its files call its tensors, unless its layers are an app's own.
    pub(crate) fn names(&self) -> Option<&TensorNames> {
        self.architecture.as_ref().map(|arch| &arch.names)
    }

    /// Its adapter's shape, if it has one.
    pub fn lora(&self) -> Option<&Lora> {
        self.method.lora()
    }

    /// Whether every weight is trained.
    pub fn is_full(&self) -> bool {
        self.method.is_full()
    }

    /// Whether a token's row of its head is trained.
    pub fn trains_head_row(&self, id: u32) -> bool {
        self.method.tables().head || self.method.token_rows().is_some_and(|it| it.ids.contains(&id))
    }

    /// Whether its embedding is its trained head.
    pub(crate) fn shares_table(&self) -> bool {
        let kind = |arch| lookups::tied_kind(arch, &self.method);
        self.architecture.as_ref().and_then(kind) == Some(WeightKind::Trained)
    }

    /// Its embedding, if the head's units hold that, trained or frozen; or the trained rows of it, which
    /// the last unit holds.
    pub(crate) fn tied_table(&self) -> Option<TiedTable> {
        let arch = self.architecture.as_ref()?;
        if arch.head.is_tied && self.method.token_rows().is_some() {
            return Some(TiedTable { kind: WeightKind::Trained, units: 1 });
        }
        let kind = lookups::tied_kind(arch, &self.method)?;
        Some(TiedTable { kind, units: self.lookups[0].holders.len() })
    }

    /// Its number formats.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The type of its activations, and of the weights that are not packed.
    pub fn dtype(&self) -> DType {
        self.precision.dtype()
    }

    /// Whether weight decay applies to a tensor. As in transformers' `Trainer`, it does to all but
    /// biases, norms and what gets no gradient. An app's own layers have no such names, so there it spares every vector.
    pub(crate) fn decays(&self, tensor: &Tensor) -> bool {
        match self.names() {
            Some(names) if names.is_constant(&tensor.name) => false,
            Some(_) => tensor.shape.len() > 1 || !is_spared_decay(&tensor.name),
            None => tensor.shape.len() > 1,
        }
    }

    /// Whether its gradients have so little range that the loss must be scaled.
    pub(crate) fn scales_loss(&self) -> bool {
        self.precision == Precision::F16
    }

    /// When its updates can start, if the user asks for `wanted`. Under loss scaling any gradient may
    /// overflow, and the step must then change nothing.
    pub(crate) fn clipping(&self, wanted: Clipping) -> Clipping {
        if self.scales_loss() { Clipping::Global } else { wanted }
    }

    /// What a device must be able to do, to run it.
    pub fn needs(&self) -> Needs {
        let arch = self.architecture.as_ref();
        let head_dim = arch.and_then(|arch| arch.attentions().map(|it| it.head_dim).max());
        Needs {
            delta_heads: arch.and_then(Architecture::delta_net).map(|it| it.sizes),
            has_attention_gate: arch.is_some_and(|it| it.attentions().any(|it| it.has_gate)),
            has_gelu: arch
                .is_some_and(|it| it.mlps().any(|it| it.activation == GateActivation::GeluTanh)),
            has_shared_expert: self.mixture().is_some_and(|it| it.shared.is_some()),
            has_sparse_attention: arch
                .is_some_and(|it| it.attentions().any(|it| it.indexer.is_some())),
            has_streams: arch.is_some_and(|it| it.streams.is_some()),
            has_stored_scales: arch.is_some_and(|it| it.layers.iter().any(|it| it.has_scalar)),
            has_logit_cap: arch.is_some_and(|it| it.head.cap.is_some()),
            has_head_tiles: self.head().len() > 1,
            has_biases: arch.is_some_and(Architecture::has_biases),
            has_sinks: arch.is_some_and(|it| it.attentions().any(|it| it.has_sinks)),
            has_clamp: self.mixture().is_some_and(|it| it.activation.clamp().is_some()),
            has_scaled_outputs: arch
                .is_some_and(|it| it.layers.iter().any(residual::has_own_output)),
            has_dropout: self.lora().is_some_and(|lora| lora.dropout > 0.0),
            has_dora: self.lora().is_some_and(|lora| lora.use_dora),
            is_full: self.is_full(),
            has_experts: self.mixture().is_some(),
            is_quantized: self.packing().is_some(),
            ..Needs::dense(self.precision, head_dim.unwrap_or(0))
        }
    }

    /// The arithmetic that rows of these lengths need, with so many loss tokens. What is recomputed does
    /// not count.
    pub(crate) fn flops(&self, rows: &[usize], loss_tokens: usize) -> f64 {
        let tokens = rows.iter().sum::<usize>();
        let row_length = batch::mean_length(rows);
        let head = self.head();
        let each = self.units.iter().enumerate().map(|(index, unit)| {
            let Flops { forward, backward, repeated, .. } = unit.flops(row_length, 1.0);
            let count = if head.contains(&index) { loss_tokens } else { tokens };
            count as f64 * (forward + backward - repeated)
        });
        each.sum()
    }

    /// Some units, in a user's terms.
    pub fn describe(&self, units: &Range<usize>) -> String {
        let name = |unit: usize| match &self.roles[unit] {
            UnitRole::Attention(layer) => format!("layer {layer}'s attention"),
            UnitRole::Mlp(layer) => format!("layer {layer}'s MLP"),
            UnitRole::Router(layer) => format!("layer {layer}'s router"),
            UnitRole::Experts(layer, group) => {
                format!("layer {layer}'s experts from {}", group.start)
            }
            UnitRole::InLayer(layer, name) => format!("layer {layer}'s {name}"),
            UnitRole::InDecoder(name) => (*name).into(),
            UnitRole::Head => "the head".into(),
            UnitRole::Own(name) => name.clone(),
        };
        match units.len() {
            1 => name(units.start),
            _ => format!("{} to {}", name(units.start), name(units.end - 1)),
        }
    }

    /// The bytes of the frozen weights that the host holds.
    pub fn frozen_bytes(&self) -> usize {
        self.buffers(WeightKind::Frozen).map(|buffer| buffer.bytes(self.dtype())).sum()
    }

    /// How many frozen weights the host holds, the embedding's included.
    pub fn frozen_parameters(&self) -> usize {
        self.frozen().map(|tensor| tensor.elements.len()).sum()
    }

    /// How many weights are trained.
    pub fn trained_parameters(&self) -> usize {
        self.trained().map(|tensor| tensor.elements.len()).sum()
    }

    /// The type that a trained tensor is saved in, unless a checkpoint had it in another.
    pub(crate) fn usual_saved_type(&self) -> safetensors::Dtype {
        let whole = self.architecture.as_ref().filter(|_| self.is_full());
        whole.map_or(safetensors::Dtype::F32, |arch| arch.stored_type)
    }

    /// The values of each token that cross into `unit`.
    pub(crate) fn border_width(&self, unit: usize) -> usize {
        self.border_widths[unit]
    }

    /// The bytes that n-gram embeddings have in the input of so many tokens, if it has any.
    pub(crate) fn ngram_place(&self, tokens: usize) -> Option<Range<usize>> {
        self.architecture.as_ref()?.ngrams?;
        Some(self.widths.activation.place(Carried::TableRows, tokens, self.dtype()))
    }

    /// Every unit, and then the embedding.
    pub(crate) fn owners(&self) -> impl Iterator<Item = Owner> + Clone + use<> {
        Owner::all(self.units.len())
    }

    /// The units that give the loss. They alone work on the loss tokens, rather than on all.
    pub(crate) fn head(&self) -> Range<usize> {
        let count =
            self.roles.iter().rev().take_while(|role| matches!(role, UnitRole::Head)).count();
        self.units.len() - count.max(1)..self.units.len()
    }

    /// An owner's buffer of one kind. That of an embedding which is the head is empty.
    pub(crate) fn tensors(&self, kind: WeightKind, owner: Owner) -> &Tensors {
        let weights = match owner {
            Owner::Unit(unit) => self.units[unit].weights(),
            Owner::Embedding => &self.host_tables,
        };
        match kind {
            WeightKind::Frozen => &weights.frozen,
            WeightKind::Trained => &weights.trained,
        }
    }

    /// Every owner's buffer of one kind.
    pub(crate) fn buffers(&self, kind: WeightKind) -> impl Iterator<Item = &Tensors> {
        self.owners().map(move |owner| self.tensors(kind, owner))
    }

    fn frozen(&self) -> impl Iterator<Item = &Tensor> {
        self.buffers(WeightKind::Frozen).flat_map(|buffer| &buffer.list)
    }

    fn trained(&self) -> impl Iterator<Item = &Tensor> {
        self.buffers(WeightKind::Trained).flat_map(|buffer| &buffer.list)
    }
}
