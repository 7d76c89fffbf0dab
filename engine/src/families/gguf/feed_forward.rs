//! The tensors of MLPs and of experts, as llama.cpp has them.

use super::mapper::TensorMapper;
use crate::arch::names::{MlpNames, weight_of};
use crate::arch::{FeedForward, Mixture};
use crate::error::Result;
use crate::gguf::tensor::{GgufTensor, Slab, SlabOrder};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ExpertPart {
    Gate,
    Up,
    Down,
}

pub(super) fn feed_forward(map: &mut TensorMapper, shape: &FeedForward) -> Result<()> {
    let arch = map.arch;
    let names = &arch.names;
    let FeedForward::Experts(mixture) = shape else { return mlp(map, names.mlp, "") };
    let apart = names.experts.router_apart.filter(|it| map.has(&weight_of(it)));
    let router = apart.unwrap_or(names.experts.router);
    for part in map.parts(router) {
        let tensor = map.whole(&format!("ffn_gate_inp.{part}"), &format!("{router}.{part}"))?;
        map.tensors.push(tensor.exact());
    }
    for (theirs, part) in [
        ("ffn_gate_exps", ExpertPart::Gate),
        ("ffn_up_exps", ExpertPart::Up),
        ("ffn_down_exps", ExpertPart::Down),
    ] {
        experts(map, mixture, theirs, part)?;
    }
    if mixture.shared.is_some() {
        mlp(map, names.experts.shared, "_shexp")?;
        let gate = map.whole("ffn_gate_inp_shexp.weight", &weight_of(names.experts.shared_gate))?;
        map.tensors.push(GgufTensor { shape: vec![arch.hidden], ..gate });
    }
    if mixture.beside.is_some() {
        mlp(map, names.mlp, "")?;
        map.copy("ffn_gate_inp.scale", names.beside.router_scale)?;
        map.copy("ffn_down_exps.scale", names.beside.expert_scales)?;
        map.norm("post_ffw_norm_1", names.beside.mlp_output_norm)?;
        map.norm("pre_ffw_norm_2", names.beside.expert_norms.before)?;
        map.norm("post_ffw_norm_2", names.beside.expert_norms.after)?;
    }
    Ok(())
}

/// A gate and an up that are one module stay one.
fn mlp(map: &mut TensorMapper, names: MlpNames, suffix: &str) -> Result<()> {
    let own = [names.down].into_iter().chain(names.gate_up.iter().rev().copied());
    let mut all = ["ffn_down", "ffn_up", "ffn_gate"].into_iter().zip(own);
    all.try_for_each(|(theirs, own)| map.module(&format!("{theirs}{suffix}"), own))
}

/// One projection of every expert, as `[experts, outputs, inputs]`, and any biases.
fn experts(
    map: &mut TensorMapper,
    mixture: &Mixture,
    theirs: &str,
    part: ExpertPart,
) -> Result<()> {
    let names = map.arch.names.experts;
    let is_down = part == ExpertPart::Down;
    let outputs = if is_down { map.arch.hidden } else { mixture.inner };
    let inputs = if is_down { mixture.inner } else { map.arch.hidden };
    // How many projections a stacked tensor has, and which of them this is.
    let count = if is_down { 1 } else { 2 };
    let index = usize::from(part == ExpertPart::Up);
    let stacked = format!(
        "{}.{}",
        names.stacked,
        if is_down { names.stacked_down } else { names.stacked_gate_up }
    );
    let mut slabs = Vec::<Slab>::new();
    if !map.has(&stacked) {
        let module = if is_down {
            names.each.down
        } else {
            names.each.gate_up[index % names.each.gate_up.len()]
        };
        for expert in 0..mixture.experts {
            let stored = map.stored(&weight_of(&format!("{}.{expert}.{module}", names.apart)))?;
            slabs.extend(stored.rows(std::iter::once(0..outputs)));
        }
    } else if names.is_transposed {
        // The gate and the up are in alternate columns.
        let source = move |at: usize| (at % inputs * outputs + at / inputs) * count + index;
        slabs = map.stored(&stacked)?.groups(inputs, &SlabOrder::new(outputs * inputs, source));
    } else {
        let starts = (0..mixture.experts).map(|expert| (expert * count + index) * outputs);
        slabs = map.stored(&stacked)?.rows(starts.map(|start| start..start + outputs));
    }
    map.tensors.push(GgufTensor::new(
        map.name(&weight_of(theirs)),
        vec![mixture.experts, outputs, inputs],
        slabs,
    ));
    if mixture.has_biases {
        let order = SlabOrder::new(outputs, move |at| at * count + index);
        let slabs = map.stored(&format!("{stacked}_bias"))?.groups(1, &order);
        let name = map.name(&format!("{theirs}.bias"));
        map.tensors.push(GgufTensor::new(name, vec![mixture.experts, outputs], slabs).exact());
    }
    Ok(())
}
