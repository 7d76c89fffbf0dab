//! A model as the planner sees it: arithmetic and bytes.

use rpipe_devices::{ALIGN, DType, Nominal, Packing, Precision};
use rpipe_offload::{BLOCK, GRAIN, SECTOR};
use rpipe_schedules::{
    Block, Borders, CHUNK_GRAIN, Costs, DecodingRoom, HostTables, Layout, Owner, Payload,
    PerWeightKind, Stored, UnitCost, WeightKind,
};
use safetensors::Dtype;

use super::caches;
use super::hardware::{Hardware, Passes};
use super::rehearsal::{Rehearsal, even_rows};
use super::shape::StepShape;
use crate::batch;
use crate::model::{Model, UnitRole};
use crate::pass::{Flops, Workspace};
use crate::units::unit::{Unit, WorkspaceBytes};

// The planner cuts chunks and sizes slots as the optimizer and the disk need them.
const _: () = assert!(CHUNK_GRAIN * BLOCK == GRAIN && rpipe_schedules::SECTOR == SECTOR);

/// An adapter's gradients are small, so they keep their precision on the link. Others go
/// as bf16 even in f16, whose range a round's sum could pass.
pub(super) fn sent_type(model: &Model) -> DType {
    if !model.is_full() || model.dtype() == DType::F32 { DType::F32 } else { DType::Bf16 }
}

/// How often a worker turns packed weights into what its GEMMs read. It changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unpacking {
    /// One matrix at a time, in scratch.
    EachUse,
    /// A whole stage, which then needs room for them.
    OnceATurn,
}

impl Unpacking {
    /// The ways that are worth planning, the leaner first.
    pub fn choices(model: &Model, hardware: &Hardware) -> &'static [Self] {
        let is_packed = |unit: &dyn Unit| !unit.weights().packable().packed_places.is_empty();
        let has_price = hardware.workers[0].nominal.flops_per_byte > 0.0;
        if has_price && model.units.iter().any(|unit| is_packed(unit.as_ref())) {
            &[Self::EachUse, Self::OnceATurn]
        } else {
            &[Self::EachUse]
        }
    }

    pub fn of(layout: &Layout) -> Self {
        if layout.keeps_unpacked() { Self::OnceATurn } else { Self::EachUse }
    }
}

/// What a unit's passes over so many `tokens` cost, given one token's `flops`: with a micro-batch's fixed
/// costs, and with its [`Unit::traffic`] as the arithmetic that takes as long.
pub(super) fn charged(
    model: &Model,
    unit: usize,
    nominal: Nominal,
    tokens: f64,
    flops: Flops,
) -> Passes {
    let overhead = match model.roles[unit] {
        UnitRole::Experts(..) => model.sparsity() * nominal.expert_overhead_tokens as f64,
        _ => nominal.overhead_tokens as f64,
    };
    let traffic = model.units[unit].traffic();
    let of_a_value = tokens * nominal.flops_per_byte * model.dtype().size() as f64;
    Passes {
        forward: (tokens + overhead) * flops.forward + of_a_value * traffic.forward,
        backward: (tokens + overhead) * flops.backward + of_a_value * traffic.backward,
    }
}

/// For a step of `micro_batches`, each of at most `capacity` tokens.
pub(super) fn of(
    model: &Model,
    hardware: &Hardware,
    shape: &StepShape,
    micro_batches: usize,
    capacity: usize,
    unpacking: Unpacking,
) -> Costs {
    let dtype = model.dtype();
    let nominal = hardware.workers[0].nominal;
    let buffers = of_buffers(model, hardware, capacity);
    let tokens = shape.typical().iter().sum::<usize>() as f64;
    let row_length = shape.row_length();
    let fast = hardware.rates.as_ref().map_or(1.0, |rates| rates.fast_effort);
    let rate = hardware.rates.as_ref().map(|rates| rates.workers[0].flops_per_second);
    let operation_flops = nominal.operation_seconds * rate.unwrap_or(nominal.flops_per_second);
    let is_launched = operation_flops > 0.0 && !matches!(model.roles[0], UnitRole::Own(_));
    let micro = is_launched.then(|| even_rows((row_length as usize).clamp(1, capacity), capacity));
    let rehearsal = micro.as_ref().map(|micro| Rehearsal { model, micro, tiling: nominal.tiling });
    let units = model.units.iter().enumerate().map(|(index, unit)| {
        let share =
            if matches!(model.roles[index], UnitRole::Head) { shape.loss_token_share } else { 1.0 };
        let effort = hardware.rates.as_ref().and_then(|rates| rates.effort.get(index).copied());
        let effort = effort.unwrap_or(Passes { forward: 1.0, backward: 1.0 });
        let flops = unit.flops(row_length, fast);
        let own = charged(model, index, nominal, share * tokens / micro_batches as f64, flops);
        // A pass takes at least as long as the host needs to queue it.
        let is_unpacked = unpacking == Unpacking::OnceATurn;
        let queued = rehearsal.as_ref().map(|it| it.operations(unit.as_ref(), is_unpacked));
        let queued = queued.unwrap_or(Passes { forward: 0.0, backward: 0.0 });
        let forward_flops = (effort.forward * own.forward).max(queued.forward * operation_flops);
        let backward_flops =
            (effort.backward * own.backward).max(queued.backward * operation_flops);
        let forward = forward_flops / flops.forward.max(1.0);
        let cost = UnitCost {
            forward_flops,
            backward_flops,
            output_flops: forward * flops.output,
            attention_flops: forward * flops.attention_output,
            ..buffers.units[index].clone()
        };
        let packable = unit.weights().packable();
        let price =
            effort.forward * nominal.flops_per_byte * packable.unpacking_traffic(dtype) as f64;
        match unpacking {
            Unpacking::OnceATurn => UnitCost {
                unpacked: packable.unpacked_bytes(dtype),
                unpacking_flops: price.max(packable.packed_places.len() as f64 * operation_flops),
                ..cost
            },
            Unpacking::EachUse => UnitCost {
                forward_flops: cost.forward_flops + price,
                backward_flops: cost.backward_flops + price,
                output_flops: cost.output_flops + price * flops.output / flops.forward.max(1.0),
                ..cost
            },
        }
    });
    let decoding = shape.rollouts.map(|it| caches::beside_training(model, hardware, it));
    Costs { units: units.collect(), decoding: decoding.unwrap_or_default(), ..buffers }
}

/// The bytes alone, for micro-batches of at most `capacity` tokens.
pub(super) fn of_buffers(model: &Model, hardware: &Hardware, capacity: usize) -> Costs {
    let dtype = model.dtype();
    let nominal = hardware.workers[0].nominal;
    let bytes = |kind, owner| model.tensors(kind, owner).bytes(dtype);
    let unit_bytes = |index: usize| {
        let unit = &model.units[index];
        let packed = PerWeightKind::from_fn(|kind| {
            let tensors = model.tensors(kind, Owner::Unit(index));
            tensors.packed_in(0..tensors.elements) / BLOCK
        });
        let WorkspaceBytes { saved, attention_output, scratch } =
            Workspace::measure(unit.as_ref(), capacity, dtype, nominal.tiling);
        UnitCost {
            attention_output,
            packed,
            frozen: bytes(WeightKind::Frozen, Owner::Unit(index)),
            trained: bytes(WeightKind::Trained, Owner::Unit(index)),
            gradients: unit.weights().trained.elements * DType::F32.size(),
            saved,
            scratch,
            ..UnitCost::default()
        }
    };
    let Payload { activation, batch, losses } =
        batch::payload(model.widths, dtype, capacity, capacity);
    let [activation, losses] = [activation, losses].map(|bytes| bytes.next_multiple_of(ALIGN));
    let tables = HostTables {
        frozen: bytes(WeightKind::Frozen, Owner::Embedding),
        trained: bytes(WeightKind::Trained, Owner::Embedding),
        tied: model.tied_table(),
    };
    let packing = model.precision().packing().or(model.packing());
    let block = Block {
        weights: BLOCK * dtype.size(),
        packed: packing.map_or(0, Packing::run_bytes) / CHUNK_GRAIN,
        sum: BLOCK * DType::F32.size(),
        sent: BLOCK * sent_type(model).size(),
        state: hardware.format(model).state_bytes(BLOCK),
        stored: hardware.storage.frozen_in_files.then(|| stored(model)),
    };
    Costs {
        units: (0..model.units.len()).map(unit_bytes).collect(),
        tables,
        borders: Borders::new(
            (0..model.units.len()).map(|unit| model.border_width(unit)).collect(),
        ),
        largest: Payload { activation, batch, losses },
        block,
        decoding: DecodingRoom::default(),
    }
}

/// The rates are about those of one Zen 5 core.
fn stored(model: &Model) -> Stored {
    let stored_type = model.architecture().stored_type;
    let bytes = BLOCK * stored_type.bitsize() / 8;
    if let Some(packing) = model.copy_packing().or(model.packing()) {
        return Stored {
            bytes,
            packed: packing.run_bytes() / CHUNK_GRAIN,
            conversion: f64::INFINITY,
        };
    }
    let conversion = match (model.precision(), stored_type) {
        (Precision::F32, Dtype::F32)
        | (Precision::Bf16, Dtype::BF16)
        | (Precision::F16, Dtype::F16) => f64::INFINITY,
        (Precision::F32, _) => 4e9,
        (Precision::Bf16 | Precision::F16, _) => 3e9,
        (Precision::Fp8 | Precision::Int8, _) => 1.4e9,
    };
    Stored { bytes, packed: bytes, conversion }
}
