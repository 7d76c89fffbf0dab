//! Checks of any device from the outside: its operations against the CPU's, and its link's speed.
//!
//! Both allocate on the device, which keeps that memory until it is dropped.

mod cases;
mod column_groups;
mod decoding;
mod delta_net;
mod experts;
mod fp8;
mod grouped;
mod head_tiles;
mod int8;
mod link;
mod outcome;
mod scene;
mod scope;
mod sparse;
mod verdict;

pub use link::{LinkSpeeds, link_speeds, link_speeds_together};
pub use scope::Scope;
pub(crate) use verdict::Verdict;

use crate::cpu::Cpu;
use crate::{Device, Needs, Precision, Result, StreamRole};
pub use outcome::{OpCheck, OpFault};
use scene::{Bench, Case};

/// Fails if `device` no longer takes work.
pub fn answers(device: &dyn Device) -> Result<()> {
    device.stream(StreamRole::Copy)?.record()?.synchronize()
}

/// Runs the operations of `scope` on `device` and on the CPU, and compares them. It goes on after
/// any fault but a crash.
///
/// The cases have awkward sizes and strides. Outputs and the gaps between rows start as NaN.
pub fn operations(device: &dyn Device, scope: impl Into<Scope>) -> Result<Vec<OpCheck>> {
    operations_beside(device, scope.into(), |_| None)
}

/// The same, except that an operation for whose name there is a `known` fault is not run again.
pub fn operations_beside(
    device: &dyn Device,
    scope: Scope,
    known: impl Fn(&str) -> Option<OpFault>,
) -> Result<Vec<OpCheck>> {
    let dtype = scope.precision().dtype();
    let cases = cases_for(device, scope.precision())?;
    let mut tested = Bench::new(device, dtype)?;
    let mut reference = Bench::new(&Cpu::reference()?, dtype)?;
    let mut checks = Vec::new();
    for (seed, case) in (0..).zip(cases) {
        let staged = tested.stage(&case, dtype, seed);
        let name = staged.tested().name();
        if !scope.covers(staged.tested()) {
            continue;
        }
        if let Some(fault) = known(name) {
            keep_worst(&mut checks, OpCheck::of_fault(name, fault));
            continue;
        }
        match tested.run(&staged) {
            Ok(found) => {
                let expected = reference.run(&reference.stage(&case, dtype, seed))?;
                found.compare(&expected).for_each(|check| keep_worst(&mut checks, check));
            }
            Err(cause) => {
                let is_crash = answers(device).is_err();
                let fault = OpFault { message: cause.to_string(), is_crash };
                keep_worst(&mut checks, OpCheck::of_fault(name, fault));
                if is_crash {
                    break;
                }
            }
        }
    }
    Ok(checks)
}

fn cases_for(device: &dyn Device, precision: Precision) -> Result<Vec<Case>> {
    for head_dim in cases::HEAD_DIMS {
        device.supports(&Needs::dense(precision, head_dim))?;
    }
    let mut all = cases::all(precision);
    let dense = Needs::dense(precision, cases::HEAD_DIMS[0]);
    if device.supports(&Needs { has_experts: true, is_quantized: true, ..dense }).is_ok() {
        all.extend(experts::all());
        all.extend(grouped::all());
    }
    let delta_heads = Some(delta_net::HEADS);
    if device.supports(&Needs { delta_heads, has_attention_gate: true, ..dense }).is_ok() {
        all.extend(delta_net::all());
    }
    if device.supports(&Needs { has_head_tiles: true, has_logit_cap: true, ..dense }).is_ok() {
        all.extend(head_tiles::all());
    }
    if device.supports(&Needs { has_streams: true, has_stored_scales: true, ..dense }).is_ok() {
        all.extend(column_groups::all());
    }
    if device.supports(&Needs { has_sparse_attention: true, ..dense }).is_ok() {
        all.extend(sparse::all());
    }
    if precision == Precision::Fp8 {
        all.extend(fp8::all());
    }
    if precision == Precision::Int8 {
        all.extend(int8::all());
    }
    all.extend(decoding::all());
    Ok(all)
}

/// Keeps one check for each operation.
fn keep_worst(checks: &mut Vec<OpCheck>, check: OpCheck) {
    match checks.iter_mut().find(|worst| worst.name == check.name) {
        Some(worst) if check.is_worse_than(worst) => *worst = check,
        Some(_) => {}
        None => checks.push(check),
    }
}
