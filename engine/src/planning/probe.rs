//! One layer of each kind and the LM head of the model itself, cut down if they would take long. Timing those gives
//! rates that hold whatever share of its time a model spends outside matmuls.

use std::time::{Duration, Instant};

use rpipe_devices::{
    BumpAllocator, DType, Device, HostArena, HostBuffer, Nominal, Op, StreamRole, Tiling,
};
use rpipe_offload::BLOCK;

use super::costs::charged;
use super::execution_plan::ExecutionPlan;
use super::hardware::Passes;
use super::rehearsal::{Rehearsal, even_rows};
use crate::arch::{Architecture, FeedForward, Head, KvSharing, Layer, Mixer};
use crate::batch::MicroBatch;
use crate::border::Carried;
use crate::error::Result;
use crate::model::{Model, UnitRole};
use crate::units::mixture::expert_groups;
use crate::units::unit::{Direction, Unit};

/// The probe is cut down until it would take this long, at a worker's nominal rate, and fits all.
const SECONDS: f64 = 0.3;
const FEWEST_TOKENS: usize = 64;
const SMALL_VOCABULARY: usize = 4096;
/// A GPU multiplies so fast that, with a small one, the final norm would be much of the head's time.
const GPU_VOCABULARY: usize = 32_768;

/// A model of those layers, and a micro-batch for it.
pub(super) struct Probe {
    model: Model,
    micro: MicroBatch,
    row_length: usize,
    tiling: Tiling,
}

impl Probe {
    pub fn new(ExecutionPlan { model, hardware, shape, workload, .. }: &ExecutionPlan) -> Self {
        let Nominal { tiling, cores, flops_per_second, .. } = hardware.workers[0].nominal;
        let probe = |arch: &Architecture, tokens: usize| {
            let row_length = (shape.row_length() as usize).clamp(2, tokens);
            let micro = even_rows(row_length, tokens);
            Self { model: model.with_architecture(arch.clone()), micro, row_length, tiling }
        };
        let mut tokens = (shape.typical().iter().sum::<usize>() / workload.micro_batches).max(2);
        let mut arch = distinct_layers(model.architecture());
        let vocabulary = if cores > 0 { SMALL_VOCABULARY } else { GPU_VOCABULARY };
        arch.vocabulary = arch.vocabulary.min(vocabulary);
        let affordable = SECONDS * flops_per_second;
        let room = hardware.workers.iter().map(|worker| worker.memory.min(hardware.vram)).min();
        let is_too_much =
            |probe: Self| probe.flops() > affordable || Some(probe.bytes() as u64) > room;
        while arch.vocabulary > SMALL_VOCABULARY && is_too_much(probe(&arch, tokens)) {
            arch.vocabulary = arch.vocabulary.next_power_of_two() / 2;
        }
        while is_too_much(probe(&arch, tokens)) {
            let suits = |halved: &Architecture| {
                model.with_architecture(halved.clone()).in_precision(model.precision()).is_ok()
            };
            match halved(&arch).filter(suits) {
                Some(halved) => arch = halved,
                None if tokens >= 2 * FEWEST_TOKENS => tokens /= 2,
                None => break,
            }
        }
        probe(&arch, tokens)
    }

    /// All that its times depend on, apart from the device.
    pub fn describe(&self) -> String {
        let Self { model, micro, row_length, .. } = self;
        format!(
            "{:?}",
            (
                model.architecture(),
                model.lora(),
                micro.tokens(),
                row_length,
                model.precision(),
                model.packing()
            )
        )
    }

    fn flops(&self) -> f64 {
        let each = self.model.units.iter().map(|unit| unit.flops(self.row_length as f64, 1.0));
        self.micro.tokens() as f64 * each.map(|it| it.forward + it.backward).sum::<f64>()
    }

    /// What the planner charges for each of its units.
    pub fn charged_flops(&self, nominal: Nominal) -> Vec<Passes> {
        let Self { model, micro, row_length, .. } = self;
        let of_unit = |index: usize| {
            let unit = &model.units[index];
            let flops = unit.flops(*row_length as f64, 1.0);
            let own = charged(model, index, nominal, micro.tokens() as f64, flops);
            let traffic = unit.weights().packable().unpacking_traffic(model.dtype());
            let unpacking = traffic as f64 * nominal.flops_per_byte;
            Passes { forward: own.forward + unpacking, backward: own.backward + unpacking }
        };
        (0..model.units.len()).map(of_unit).collect()
    }

    /// Its unit whose times stand for those of a `unit` of the whole `model`.
    pub fn stand_in(&self, model: &Model, unit: usize) -> usize {
        let arch = model.architecture();
        let probed = |layer: usize| {
            let kind = timed_as(&arch.layers[layer], arch);
            distinct_layers(arch).layers.iter().take_while(|it| **it != kind).count()
        };
        let own = match model.roles[unit] {
            UnitRole::Attention(layer) => UnitRole::Attention(probed(layer)),
            UnitRole::Mlp(layer) => UnitRole::Mlp(probed(layer)),
            UnitRole::Router(layer) => UnitRole::Router(probed(layer)),
            UnitRole::Experts(layer, _) => {
                let group = self.model.mixture().and_then(|it| it.only_group);
                UnitRole::Experts(probed(layer), 0..group.unwrap_or(0))
            }
            UnitRole::InLayer(layer, name) => UnitRole::InLayer(probed(layer), name),
            UnitRole::InDecoder(name) => UnitRole::InDecoder(name),
            UnitRole::Head | UnitRole::Own(_) => UnitRole::Head,
        };
        self.model.roles.iter().position(|role| *role == own).expect("it has each kind of layer")
    }

    fn rehearsal(&self) -> Rehearsal<'_> {
        Rehearsal { model: &self.model, micro: &self.micro, tiling: self.tiling }
    }

    /// What its largest unit takes.
    fn bytes(&self) -> usize {
        let each = self.model.units.iter().map(|unit| {
            BumpAllocator::measure(|allocator| self.rehearsal().allocate(unit.as_ref(), allocator))
        });
        each.max().unwrap_or(0).next_multiple_of(BLOCK * DType::F32.size())
    }

    /// Routing weights that give each expert as many tokens, if it has experts.
    fn even_routing(&self) -> Result<Option<HostBuffer>> {
        let Some(mixture) = self.model.mixture() else { return Ok(None) };
        let mut weights = vec![0.0; self.micro.tokens() * mixture.experts];
        for choice in 0..self.micro.tokens() * mixture.choice.count {
            weights[choice / mixture.choice.count * mixture.experts + choice % mixture.experts] =
                1.0;
        }
        let dtype = self.model.dtype();
        let bytes = weights.len() * dtype.size();
        let host = HostArena::new(bytes)?.take(bytes);
        host.write(|out| dtype.encode(&weights, &mut out[..bytes]));
        Ok(Some(host))
    }

    /// Each unit's seconds, forward and backward. They take turns in one piece of memory.
    pub fn time(&self, device: &dyn Device) -> Result<Vec<Passes>> {
        let rehearsal = self.rehearsal();
        let tokens = self.micro.tokens();
        let described = rehearsal.batch_bytes();
        let bytes = self.bytes();
        let memory = device.alloc(bytes)?;
        let batch = device.alloc(described)?;
        let description = HostArena::new(described)?.take(described);
        let angles = self.model.architecture().ropes().table(tokens);
        description.write(|bytes| self.micro.describe(&angles, bytes));
        let routing = self.even_routing()?;
        let routing_place =
            self.model.widths.activation.place(Carried::RoutingWeights, tokens, self.model.dtype());
        let stream = &mut *device.stream(StreamRole::Compute)?;
        stream.upload(batch, &description, 0)?;

        let seconds = median_of(|| {
            let mut passes = Vec::new();
            for unit in self.model.units.iter().map(Box::as_ref) {
                let out = memory.matrix(bytes / DType::F32.size() / BLOCK, BLOCK, DType::F32);
                stream.run(Op::Zero { out })?;
                let regions = rehearsal.allocate(unit, &mut BumpAllocator::new(memory));
                if let Some(routing) = &routing {
                    stream.upload(regions.x.slice(routing_place.clone()), routing, 0)?;
                }
                for direction in [Unit::forward as Direction, Unit::backward] {
                    let start = stream.stamp()?;
                    rehearsal.pass((unit, direction), stream, &regions, batch)?;
                    passes.push(start..stream.stamp()?);
                }
            }
            passes
                .into_iter()
                .map(|pass| Ok((pass.end.time()? - pass.start.time()?).as_secs_f64().max(1e-9)))
                .collect()
        })?;
        let pairs = seconds.as_chunks().0.iter();
        Ok(pairs.map(|&[forward, backward]| Passes { forward, backward }).collect())
    }
}

/// A timing is repeated until it has had this long, or this many turns, after one to warm up.
pub(super) const PATIENCE: Duration = Duration::from_millis(1500);

pub(super) const MOST_TURNS: usize = 50;

/// The medians of the figures that `time` gives, over some turns after the first.
pub(super) fn median_of(mut time: impl FnMut() -> Result<Vec<f64>>) -> Result<Vec<f64>> {
    time()?;
    let start = Instant::now();
    let mut turns = vec![time()?];
    while turns.len() < MOST_TURNS && start.elapsed() < PATIENCE {
        turns.push(time()?);
    }
    let figures = 0..turns[0].len();
    let median = |at: usize| {
        turns.sort_by(|a, b| a[at].total_cmp(&b[at]));
        turns[turns.len() / 2][at]
    };
    Ok(figures.map(median).collect())
}

/// A layer without what only changes its count of flops. Its first group of experts stands for all.
fn timed_as(layer: &Layer, arch: &Architecture) -> Layer {
    let mut layer = layer.clone();
    if let Mixer::Attention(attention) = &mut layer.mixer {
        attention.window = None;
        attention.sharing = attention.reuses_kv().then_some(KvSharing::Reuses { is_last: true });
    }
    if let FeedForward::Experts(mixture) = &mut layer.feed_forward {
        mixture.only_group =
            expert_groups(mixture, arch.vocabulary).next().map(|group| group.len());
    }
    layer
}

/// One of each distinct kind of its layers, and its LM head as one unit.
fn distinct_layers(arch: &Architecture) -> Architecture {
    let mut layers = Vec::new();
    for kind in arch.layers.iter().map(|layer| timed_as(layer, arch)) {
        if !layers.contains(&kind) {
            layers.push(kind);
        }
    }
    let head = Head { tiles: Some(1), ..arch.head };
    Architecture { layers, head, ..arch.clone() }
}

/// About half as wide, unless it is so narrow that its matmuls would then run slower.
fn halved(arch: &Architecture) -> Option<Architecture> {
    let half = |width: usize| (width / 2).next_multiple_of(64);
    let mut halved = Architecture { hidden: half(arch.hidden), ..arch.clone() };
    for layer in &mut halved.layers {
        let (heads, key_heads) = match &mut layer.mixer {
            Mixer::Attention(attention) => (&mut attention.heads, &mut attention.kv_heads),
            Mixer::DeltaNet(shape) => (&mut shape.value_heads, &mut shape.key_heads),
        };
        *key_heads = key_heads.div_ceil(2);
        *heads = (*heads / 2).max(1).next_multiple_of(*key_heads);
        match &mut layer.feed_forward {
            FeedForward::Dense(mlp) => mlp.inner = half(mlp.inner),
            FeedForward::Experts(mixture) => {
                mixture.inner = half(mixture.inner);
                mixture.only_group = mixture.only_group.map(|count| count.div_ceil(2));
            }
        }
    }
    (arch.hidden > 1024).then_some(halved)
}
