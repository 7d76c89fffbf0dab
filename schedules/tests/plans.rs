//! Layouts fit, plans are valid, and the validator catches the plans that are not.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rpipe_schedules::{
    Action, Assignment, Block, Borders, Buffer, Cause, Clipping, Costs, Dispatcher, Host,
    HostRates, HostSlot, HostTables, Invalid, Lane, Layout, Machine, Owner, Payload, PerDirection,
    PerWeightKind, Planner, Prefetch, Ring, SimulatedRun, Span, Spill, StateClass, Stored,
    StreamKind, Task, TaskGraph, TiedTable, TierBytes, Timing, TooSmall, UnitCost, UpdateMode,
    Updates, Validator, WeightKind, Worker, Workload,
};

/// The bytes of a block of weights, by which the tests' other sizes are scaled too.
const B: usize = 256;
const AMPLE: (Spill, usize) = (Spill::Nothing, 1 << 40);
const LEAST_RAM: (Spill, usize) = (Spill::Everything, 0);

fn unit(flops: f64, frozen: usize, trained: usize, saved: usize) -> UnitCost {
    let forward_flops = flops;
    let backward_flops = flops;
    let [frozen, trained, saved] = [frozen, trained, saved].map(|blocks| B * blocks);
    // Some units have saved attention outputs, and about half of the bytes of weights are packed.
    let attention_output = saved / B % 3 * B;
    let packed = PerWeightKind { frozen: frozen / (2 * B) * 2, trained: trained / (2 * B) * 2 };
    let gradients = 2 * trained + packed.trained * B;
    UnitCost {
        forward_flops,
        backward_flops,
        frozen,
        trained,
        gradients,
        saved,
        scratch: 8 * B,
        output_flops: flops / 4.0,
        attention_flops: if attention_output > 0 { flops / 2.0 } else { 0.0 },
        attention_output,
        packed,
        ..UnitCost::default()
    }
}

/// The same, with its packed weights unpacked once a turn.
fn unpacked_once(unit: UnitCost) -> UnitCost {
    let blocks = unit.packed.frozen + unit.packed.trained;
    UnitCost { unpacked: blocks * B, unpacking_flops: blocks as f64 / 100.0, ..unit }
}

/// Micro-batches of several sizes; the first is the largest.
fn payload(index: usize) -> Payload {
    let tokens = 4 - index % 3;
    Payload { activation: 4 * B * tokens, batch: tokens, losses: tokens }
}

const FROZEN_TABLE: HostTables = HostTables { frozen: 40 * B, trained: 0, tied: None };
const TRAINED_TABLE: HostTables = HostTables { frozen: 0, trained: 40 * B, tied: None };
const TIED_TABLE: HostTables = HostTables {
    frozen: 0,
    trained: 0,
    tied: Some(TiedTable { kind: WeightKind::Trained, units: 1 }),
};
const EVERY_TABLE: HostTables = HostTables {
    frozen: 20 * B,
    trained: 20 * B,
    tied: Some(TiedTable { kind: WeightKind::Trained, units: 1 }),
};
const FROZEN_TILES: HostTables = HostTables {
    frozen: 0,
    trained: 0,
    tied: Some(TiedTable { kind: WeightKind::Frozen, units: 2 }),
};
const EMBEDDINGS: [HostTables; 5] =
    [FROZEN_TILES, FROZEN_TABLE, TIED_TABLE, TRAINED_TABLE, EVERY_TABLE];

/// A worker's speed, the speed of its link, and its blocks beyond the least that a worker needs.
type Card = (f64, f64, isize);

fn equal(workers: usize, spare: isize) -> Vec<Card> {
    vec![(1.0, 1.0, spare); workers]
}

fn workload(micro_batches: usize, round_size: Option<usize>, update: UpdateMode) -> Workload {
    let most_micro_batches = micro_batches;
    let typical = payload(1);
    let updates = Updates { mode: update, clipping: Clipping::Global };
    Workload { micro_batches, most_micro_batches, typical, round_size, updates, most_fused: None }
}

fn layout(
    units: Vec<UnitCost>,
    embedding: HostTables,
    cards: &[Card],
    host: (Spill, usize),
    workload: Workload,
) -> Layout {
    fitted(units, embedding, cards, host, workload).0
}

/// The host has `spare_ram` blocks more than the least. One of `cards` must have the least.
fn fitted(
    units: Vec<UnitCost>,
    embedding: HostTables,
    cards: &[Card],
    (spill, spare_ram): (Spill, usize),
    workload: Workload,
) -> (Layout, Machine) {
    let block = Block {
        weights: B,
        packed: B / 2,
        sum: 2 * B,
        sent: B,
        state: 5 * B,
        stored: Some(Stored { bytes: B, packed: B, conversion: 30.0 * B as f64 }),
    };
    let borders = Borders::new((0..units.len()).map(|unit| 1 + unit % 3 / 2).collect());
    let costs = Costs {
        units,
        borders,
        tables: embedding,
        largest: payload(0),
        block,
        decoding: Default::default(),
    };
    let machine = |vram: &dyn Fn(isize) -> usize, ram| {
        let [memory, optimizer, read, write] = [400, 200, 10, 5].map(|blocks| (blocks * B) as f64);
        let host = Host {
            ram,
            spill,
            disk: usize::MAX,
            cores: 2,
            rates: HostRates { memory, optimizer, read, write },
        };
        let worker = |&(flops_per_second, link, spare): &Card| Worker {
            vram: vram(spare),
            flops_per_second,
            link_bytes_per_second: link * 50.0 * B as f64,
            cores: 0,
        };
        Machine { workers: cards.iter().map(worker).collect(), host, hop_seconds: 0.0 }
    };
    let choose = |machine: &Machine| Planner::new(&costs, machine, workload).choose();
    let Err(TooSmall::Vram(least)) = choose(&machine(&|_| 0, 0)) else {
        panic!("no memory is too little")
    };
    assert_eq!(choose(&machine(&|_| least - 1, 0)).unwrap_err(), TooSmall::Vram(least));
    let vram = &|spare| least.saturating_add_signed(spare * B as isize);
    let Err(TooSmall::Ram(least)) = choose(&machine(vram, 0)) else {
        panic!("no RAM is too little")
    };
    assert_eq!(choose(&machine(vram, least - 1)).unwrap_err(), TooSmall::Ram(least));
    let ram = least + spare_ram * B;
    let machine = machine(vram, ram);
    let layout = choose(&machine).unwrap();
    for (at, worker) in machine.workers.iter().enumerate() {
        assert!(layout.device_buffers(at).map(|(_, bytes)| bytes).sum::<usize>() <= worker.vram);
    }
    assert!(layout.ram_bytes() <= ram);
    for class in StateClass::ALL {
        let TierBytes { in_ram, on_disk } = layout.placed(class);
        assert!(match spill {
            Spill::Nothing => on_disk == 0,
            Spill::Frozen => on_disk == 0 || class >= StateClass::Frozen,
            Spill::Overflow => true,
            Spill::Everything => in_ram == 0,
        });
    }
    (layout, machine)
}

fn even_layout(workers: usize, spare: isize, update: UpdateMode) -> Layout {
    let workload = workload(8, None, update);
    layout(
        vec![unit(10.0, 1000, 4, 100); 24],
        FROZEN_TABLE,
        &equal(workers, spare),
        AMPLE,
        workload,
    )
}

fn plans(
    layout: &Layout,
    prefetch: Prefetch,
    clipping: Clipping,
    steps: &[usize],
) -> Vec<TaskGraph> {
    more_plans(&mut Dispatcher::new(layout.clone(), prefetch), clipping, steps)
}

/// The times that each unit's passes would take on workers of these speeds.
fn timings(layout: &Layout, speeds: &[f64]) -> Vec<Timing> {
    let each = (0..layout.workers()).flat_map(|worker| {
        layout.costs.units.iter().enumerate().map(move |(at, unit)| Timing {
            worker,
            units: at..at + 1,
            amounts: PerDirection { forward: 1.0, backward: 1.0 },
            seconds: (unit.forward_flops + unit.backward_flops) / speeds[worker],
        })
    });
    each.collect()
}

fn more_plans(dispatcher: &mut Dispatcher, clipping: Clipping, steps: &[usize]) -> Vec<TaskGraph> {
    steps
        .iter()
        .flat_map(|&count| {
            [
                dispatcher.passes(&(count..2 * count).map(payload).collect::<Vec<_>>()),
                dispatcher.update(clipping),
            ]
        })
        .collect()
}

fn validate(layout: &Layout, plans: &[TaskGraph]) -> Result<(), Invalid> {
    let mut validator = Validator::new(layout.clone());
    plans.iter().try_for_each(|plan| validator.check(plan))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_plan_is_valid_within_budget_and_free_of_deadlock(
        units in prop::collection::vec((1.0..50.0, 0..200usize, 0..60usize, 0..200usize), 1..12),
        embedding in prop::sample::select(&EMBEDDINGS[..]),
        mut cards in prop::collection::vec((0.2..2.0, 0.05..2.0, -100..3000isize), 1..9),
        spare in 0..14u32,
        (alike, head_is_frozen) in any::<(bool, bool)>(),
        real_speeds in prop::collection::vec(0.3..3.0, 8),
        spill in prop::sample::select(&[Spill::Nothing, Spill::Frozen, Spill::Overflow, Spill::Everything][..]),
        spare_ram in 0..14u32,
        round_size in prop::option::of(1..5usize),
        steps in prop::collection::vec(1..13usize, 1..4),
        (delayed, clipped, prefetched, keeps_unpacked) in any::<(bool, bool, bool, bool)>(),
    ) {
        let mut units: Vec<_> = units.into_iter().map(|(a, b, c, d)| unit(a, b, c, d)).collect();
        if keeps_unpacked {
            units = units.into_iter().map(unpacked_once).collect();
        }
        if let Some(TiedTable { kind, units: tiles }) = embedding.tied {
            let tile = match kind {
                WeightKind::Frozen => unit(30.0, 25, 0, 10),
                WeightKind::Trained => unit(30.0, 0, 50, 10),
            };
            units.extend(vec![tile; tiles]);
        } else if head_is_frozen {
            units.push(unit(150.0, 50, 0, 10));
        }
        cards[0].2 = (1 << spare) - 1;
        if alike {
            cards = vec![cards[0]; cards.len()];
        }
        let update = if delayed { UpdateMode::Delayed } else { UpdateMode::Exact };
        let workload = workload(steps[0], round_size, update);
        let (layout, machine) = fitted(units, embedding, &cards, (spill, (1 << spare_ram) - 1), workload);
        let prefetch = if prefetched { Prefetch::On } else { Prefetch::Off };
        let clipping = if clipped { Clipping::Global } else { Clipping::Off };
        let mut dispatcher = Dispatcher::new(layout.clone(), prefetch);
        let mut all = more_plans(&mut dispatcher, clipping, &steps);
        if let Some(other) = layout.rebalanced(&machine, workload, &timings(&layout, &real_speeds)) {
            dispatcher.change_to(other);
            all.extend(more_plans(&mut dispatcher, clipping, &steps));
        }
        validate(&layout, &all)?;

        // A task that could never start would be missing from the timeline.
        let micro_batches: Vec<_> = (steps[0]..2 * steps[0]).map(payload).collect();
        let timeline = SimulatedRun { layout: &layout, machine: &machine, clipping, prefetch }.run(&micro_batches, 3);
        let planned = more_plans(&mut Dispatcher::warm(layout.clone(), prefetch), clipping, &[steps[0]; 3]);
        let count = planned.iter().map(|plan| plan.tasks.len()).sum::<usize>();
        prop_assert_eq!(timeline.lanes.values().map(Vec::len).sum::<usize>(), count);
        let shares = timeline.shares(&(0..3));
        prop_assert!((shares.values().sum::<f64>() - 1.0).abs() < 1e-6 && shares[&Cause::Compute] > 0.0, "{:?}", shares);
    }
}

#[test]
fn a_model_that_fits_is_one_stage_whose_weights_are_sent_once() {
    let layout = even_layout(2, 1 << 20, UpdateMode::Exact);
    assert_eq!(layout.partition.stages(), 1);
    let text: String = plans(&layout, Prefetch::On, Clipping::Global, &[8, 8])
        .iter()
        .map(TaskGraph::to_string)
        .collect();
    assert_eq!(
        text.matches("copy Frozen { chunk: Chunk { owner: Unit(5), index: 0 } }").count(),
        2,
        "once to each worker"
    );
}

#[test]
fn stages_go_round_the_workers_and_on_from_step_to_step() {
    let workload = Workload { most_fused: Some(2), ..workload(8, Some(8), UpdateMode::Exact) };
    let layout = layout(
        vec![unit(10.0, 1000, 4, 100); 24],
        FROZEN_TABLE,
        &equal(4, 12_000),
        AMPLE,
        workload,
    );
    let partition = &layout.partition;
    assert!(partition.assignment == Assignment::Stages && partition.turns() > 4);

    let plans = plans(&layout, Prefetch::On, Clipping::Global, &[8, 8]);
    let mut workers: Vec<_> = (plans.iter().flat_map(|plan| &plan.tasks))
        .filter_map(|task| match task.id.lane {
            Lane::Worker(worker, StreamKind::Compute) => Some(worker),
            _ => None,
        })
        .collect();
    workers.dedup();
    let assigned = partition.order.iter().copied().cycle().take(2 * partition.turns());
    assert_eq!(workers, assigned.collect::<Vec<_>>());
    assert_eq!(workers[..8], [0, 1, 2, 3, 0, 1, 2, 3]);
}

#[test]
fn only_exact_updates_hold_the_next_step_back() {
    for (update, held) in [(UpdateMode::Exact, true), (UpdateMode::Delayed, false)] {
        let plans = plans(&even_layout(2, 3000, update), Prefetch::On, Clipping::Global, &[4, 4]);
        let mut waits = plans[2].tasks.iter().flat_map(|task| &task.after);
        assert_eq!(waits.any(|earlier| earlier.lane == Lane::Update), held);
    }
}

#[test]
fn an_embedding_on_disk_is_read_after_the_forward_pass_of_the_round_before() {
    for (host, waits) in [(LEAST_RAM, true), (AMPLE, false)] {
        let units = vec![unit(10.0, 1000, 4, 100); 24];
        let workload = workload(4, Some(4), UpdateMode::Exact);
        let layout = layout(units, FROZEN_TABLE, &equal(1, 3000), host, workload);
        let plans = plans(&layout, Prefetch::On, Clipping::Global, &[4, 4]);
        let fused = layout.partition.backward[0].start;
        let ends_forward = |task: &&Task| matches!(&task.action, Action::Pass(pass) if pass.units.end == fused && pass.micro == 3);
        let last_forward = plans[0].tasks.iter().find(ends_forward).unwrap();
        let first_embed = &plans[2].tasks[0];
        assert_eq!(first_embed.id.lane, Lane::Feed);
        assert_eq!(first_embed.after.contains(&last_forward.id), waits);
    }
}

#[test]
fn an_exact_update_reads_its_state_ahead_into_ram_that_no_state_may_live_in() {
    let state_slots = |update, host| {
        let units = vec![unit(10.0, 0, 1000, 100); 24];
        let layout =
            layout(units, TRAINED_TABLE, &equal(1, 30_000), host, workload(4, None, update));
        let is_slot = |location: &&Span| {
            matches!(
                location.buffer,
                Buffer::Host(HostSlot::Staging { ring: Ring::UpdateState, .. })
            )
        };
        layout.locations().iter().filter(is_slot).count()
    };
    let fewest = state_slots(UpdateMode::Exact, LEAST_RAM);
    assert!(state_slots(UpdateMode::Exact, (Spill::Everything, 1 << 20)) > fewest);
    assert_eq!(state_slots(UpdateMode::Delayed, (Spill::Everything, 1 << 20)), fewest);
}

#[test]
fn what_ram_holds_is_spread_evenly_through_the_model() {
    let workload = workload(8, None, UpdateMode::Exact);
    let units = vec![unit(10.0, 1000, 4, 100); 24];
    let layout = layout(units, FROZEN_TABLE, &equal(1, 3000), (Spill::Frozen, 16_000), workload);
    let TierBytes { in_ram, on_disk } = layout.placed(StateClass::Frozen);
    assert!(in_ram > 5000 * B && on_disk > 5000 * B, "{in_ram} and {on_disk}");
    let read_in = |units: std::ops::Range<usize>| -> usize {
        let chunks = units.flat_map(|unit| layout.chunks(WeightKind::Frozen, Owner::Unit(unit)));
        let locations = chunks.map(|chunk| layout.location(HostSlot::Frozen { chunk }));
        locations.filter(|location| location.on_disk()).map(|location| location.bytes.len()).sum()
    };
    for quarter in 0..4 {
        assert!(read_in(6 * quarter..6 * quarter + 6).abs_diff(on_disk / 4) < on_disk / 10);
    }
}

#[test]
fn updates_start_during_backward_without_clipping_and_in_forward_order_with_it() {
    let layout = even_layout(1, 3000, UpdateMode::Exact);
    for (clipping, first_unit, waits_for_all) in
        [(Clipping::Off, 23, false), (Clipping::Global, 0, true)]
    {
        let plans = plans(&layout, Prefetch::On, clipping, &[4]);
        let last_sum = plans[0].tasks.iter().rfind(|task| task.id.lane == Lane::Reduce).unwrap();
        assert_eq!(plans[1].tasks[0].after.contains(&last_sum.id), waits_for_all);
        let mut updates = plans[1].tasks.iter().filter_map(|task| match task.action {
            Action::Update { chunk, .. } => Some(chunk.owner),
            _ => None,
        });
        assert_eq!(updates.next(), Some(Owner::Unit(first_unit)));
    }
}

/// Damages each task in turn, where `damage` applies, and expects a refusal every time.
fn assert_caught(damage: impl Fn(&mut TaskGraph, usize) -> bool) {
    for host in [AMPLE, LEAST_RAM] {
        EMBEDDINGS.into_iter().for_each(|embedding| assert_caught_with(embedding, host, &damage));
    }
}

fn assert_caught_with(
    embedding: HostTables,
    host: (Spill, usize),
    damage: impl Fn(&mut TaskGraph, usize) -> bool,
) {
    let workload = workload(3, Some(2), UpdateMode::Exact);
    let layout = layout(vec![unit(10.0, 20, 17, 100); 3], embedding, &equal(2, 0), host, workload);
    let good = plans(&layout, Prefetch::On, Clipping::Global, &[3, 1]);
    let mut tried = 0;
    for (plan, task) in (0..good.len()).flat_map(|p| (0..good[p].tasks.len()).map(move |t| (p, t)))
    {
        let mut bad = good.clone();
        if damage(&mut bad[plan], task) {
            tried += 1;
            assert!(validate(&layout, &bad).is_err(), "accepted: {}", good[plan].tasks[task]);
        }
    }
    assert!(tried > 10);
}

#[test]
fn the_validator_catches_a_dropped_wait() {
    assert_caught(|plan, task| plan.tasks[task].after.pop().is_some());
}

#[test]
fn the_validator_catches_a_dropped_task() {
    assert_caught(|plan, task| {
        plan.tasks.remove(task);
        true
    });
}

#[test]
fn the_validator_catches_a_pass_over_the_wrong_micro_batch() {
    assert_caught(|plan, task| match &mut plan.tasks[task].action {
        Action::Pass(pass) => {
            pass.micro ^= 1;
            true
        }
        _ => false,
    });
}

#[test]
fn the_validator_catches_weights_that_a_turn_has_not_unpacked() {
    let units = vec![unpacked_once(unit(10.0, 20, 17, 100)); 3];
    let workload = workload(2, Some(2), UpdateMode::Exact);
    let layout = layout(units, FROZEN_TABLE, &equal(1, 0), AMPLE, workload);
    let good = plans(&layout, Prefetch::On, Clipping::Global, &[2, 2]);
    validate(&layout, &good).unwrap();
    let mut first_passes = 0;
    for task in 0..good[2].tasks.len() {
        let mut bad = good.clone();
        if let Action::Pass(pass) = &mut bad[2].tasks[task].action
            && std::mem::take(&mut pass.is_first)
        {
            first_passes += 1;
            assert!(validate(&layout, &bad).is_err(), "accepted: {}", good[2].tasks[task]);
        }
    }
    assert_eq!(first_passes, layout.partition.turns());
}
