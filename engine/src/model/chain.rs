//! A decoder as a chain: each layer's attention, then its MLP or its router and its groups of experts, and
//! last the head. Per-layer embeddings and gated streams put more units between those.

use super::UnitRole;
use crate::arch::{FeedForward, Layer, Mixer, Mixture};
use crate::units::attention::SelfAttention;
use crate::units::build::Build;
use crate::units::delta_net::GatedDeltaNet;
use crate::units::experts::Experts;
use crate::units::head;
use crate::units::mixture::expert_groups;
use crate::units::mlp::GatedMlp;
use crate::units::mlp_beside_experts::MlpBesideExperts;
use crate::units::per_layer::{PerLayerGate, PerLayerInputs};
use crate::units::residual::Position;
use crate::units::router::Router;
use crate::units::scaled_router::ScaledRouter;
use crate::units::streams::{Inflow, NgramEmbedding, StreamMix};
use crate::units::unit::Unit;

/// The units so far.
struct ChainBuilder<'a> {
    build: &'a Build<'a>,
    units: Vec<(UnitRole, Box<dyn Unit>)>,
    /// Whether they or the embedding train anything.
    trains_any: bool,
    /// What the next unit on gated streams must bring into them.
    inflow: Inflow,
}

pub(crate) fn chain(build: &Build) -> Vec<(UnitRole, Box<dyn Unit>)> {
    let arch = build.arch;
    let trains_any = build.method.tables().embedding || build.method.token_rows().is_some();
    let mut chain =
        ChainBuilder { build, units: Vec::new(), trains_any, inflow: Inflow::Embedding };
    if let Some(width) = arch.per_layer_width {
        let unit = PerLayerInputs::new(build, width, trains_any);
        chain.push(UnitRole::InDecoder("the per-layer embeddings"), unit);
    }
    for (index, layer) in arch.layers.iter().enumerate() {
        chain.add_layer(index, layer);
    }
    if let Some(shape) = arch.streams {
        let module = arch.names.in_decoder(arch.names.streams.before_head);
        let unit = StreamMix::new(build, &module, shape, chain.inflow, chain.trains_any);
        chain.push(UnitRole::InDecoder("the streams' last mix"), unit);
    }
    chain.units.extend(head::units(build).into_iter().map(|unit| (UnitRole::Head, unit)));
    chain.units
}

impl ChainBuilder<'_> {
    fn push(&mut self, role: UnitRole, unit: impl Unit + 'static) {
        self.trains_any |= unit.weights().trained.elements > 0;
        self.units.push((role, Box::new(unit)));
    }

    /// That of the next unit.
    fn position<'a>(&self, layer: &'a Layer, prefix: &'a str, is_last: bool) -> Position<'a> {
        Position { layer, prefix, needs_input_grad: self.trains_any, is_last }
    }

    fn add_layer(&mut self, index: usize, layer: &Layer) {
        let build = self.build;
        let arch = build.arch;
        let prefix = &arch.names.layer(index);
        if let Some(shapes) = arch.streams.zip(arch.ngrams).filter(|_| layer.has_ngrams) {
            let unit = NgramEmbedding::new(build, index, shapes, self.inflow, self.trains_any);
            self.push(UnitRole::InLayer(index, "n-gram embedding"), unit);
            self.inflow = Inflow::Nothing;
        }

        self.add_mix(index, arch.names.streams.before_mixer, "first mix");
        let position = self.position(layer, prefix, false);
        let role = UnitRole::Attention(index);
        match &layer.mixer {
            Mixer::Attention(shape) => self.push(role, SelfAttention::unit(build, position, shape)),
            Mixer::DeltaNet(shape) => self.push(role, GatedDeltaNet::unit(build, position, *shape)),
        }

        self.add_mix(index, arch.names.streams.before_feed_forward, "second mix");
        let position = self.position(layer, prefix, arch.per_layer_width.is_none());
        match &layer.feed_forward {
            FeedForward::Dense(mlp) => {
                self.push(UnitRole::Mlp(index), GatedMlp::unit(build, position, *mlp))
            }
            FeedForward::Experts(mixture) => self.add_mixture(index, position, mixture),
        }

        if let Some(width) = arch.per_layer_width {
            let unit = PerLayerGate::unit(build, self.position(layer, prefix, true), index, width);
            self.push(UnitRole::InLayer(index, "own embedding"), unit);
        }
    }

    /// The mix before a sublayer, if there are gated streams.
    fn add_mix(&mut self, index: usize, module: &str, name: &'static str) {
        let build = self.build;
        let Some(shape) = build.arch.streams else { return };
        let module = &format!("{}.{module}", build.arch.names.layer(index));
        let unit = StreamMix::new(build, module, shape, self.inflow, self.trains_any);
        self.push(UnitRole::InLayer(index, name), unit.with_gates(build, module));
        self.inflow = Inflow::Output;
    }

    fn add_mixture(&mut self, index: usize, position: Position, mixture: &Mixture) {
        let build = self.build;
        let role = UnitRole::Router(index);
        match mixture.beside {
            Some(_) => self.push(role, ScaledRouter::new(build, position, mixture)),
            None => self.push(role, Router::unit(build, position, mixture)),
        }
        let position = Position { needs_input_grad: self.trains_any, ..position };
        for group in expert_groups(mixture, build.arch.vocabulary) {
            let experts = Experts::new(build, position, mixture, group.clone());
            self.push(UnitRole::Experts(index, group), experts);
        }
        if let Some(mlp) = mixture.beside {
            let position = Position { needs_input_grad: self.trains_any, ..position };
            self.push(UnitRole::Mlp(index), MlpBesideExperts::unit(build, position, mlp));
        }
    }
}
