//! Finding the scales of tensors that are published quantised.

use std::sync::Arc;

use bytemuck::cast_slice;
use rpipe_devices::{DType, Packing};
use safetensors::Dtype;
use serde::Deserialize;

use super::checkpoint::Checkpoint;
use super::convert::convert;
use super::encoding::{Encoding, EncodingKind, FP8_SCALES, NF4_STATE, Nested, SIDE, StoredTensor};
use crate::arch::names::TensorNames;

/// The scale of a module's input, in static FP8. rpipe does not quantise activations by it.
const FP8_INPUT_SCALE: &str = "activation_scale";

/// The one scale of an FP8 n-gram table, after its module's name.
const TABLE_SCALE: &str = "weight_scale";

const MXFP4_CODES: &str = "_blocks";

/// What bitsandbytes keeps as JSON.
#[derive(Deserialize)]
struct QuantState {
    blocksize: usize,
    shape: [usize; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// The value of a tensor, if it is one float.
fn only_scale(files: &Checkpoint, stored: &StoredTensor) -> Option<f32> {
    let is_float = matches!(stored.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16);
    (is_float && stored.shape.iter().all(|size| *size == 1)).then(|| {
        let mut scale = 0.0;
        convert(files.mapped(stored), stored.dtype, bytemuck::bytes_of_mut(&mut scale), DType::F32);
        scale
    })
}

impl Encoding {
    /// Puts one tensor, of its values' shape, in the place of each quantised one and its companions.
    pub fn fold(files: &mut Checkpoint) -> std::result::Result<(), String> {
        type Read = fn(&mut Checkpoint, &str) -> Option<(Encoding, Vec<usize>)>;
        let kinds: [(&str, &str, Read); 3] = [
            (FP8_SCALES, "FP8 in blocks of 128 × 128, or per tensor", Self::fp8),
            (NF4_STATE, "bitsandbytes NF4", Self::nf4),
            (MXFP4_CODES, "MXFP4", Self::mxfp4),
        ];
        for (mark, what, read) in kinds {
            for name in Vec::from_iter(
                files.names().filter_map(|it| it.strip_suffix(mark).map(String::from)),
            ) {
                let (encoding, shape) = read(files, &name).ok_or_else(|| {
                    format!("holds {name} with scales or shapes that are not those of {what}")
                })?;
                let stored = StoredTensor { dtype: Dtype::BF16, shape, ..encoding.codes.clone() };
                files
                    .tensors
                    .insert(name, StoredTensor { encoding: Some(Arc::new(encoding)), ..stored });
            }
        }
        Ok(())
    }

    /// The same for n-gram tables, whose shards have one scale together.
    pub fn fold_tables(files: &mut Checkpoint, names: &TensorNames) {
        let is_scale = |name: &&str| names.is_of_ngram_table(name) && name.ends_with(TABLE_SCALE);
        for name in Vec::from_iter(files.names().filter(is_scale).map(String::from)) {
            let Some(scales) = files.tensors.remove(&name) else { continue };
            let Some(scale) = only_scale(files, &scales) else { continue };
            let module = name.trim_end_matches(TABLE_SCALE);
            for (name, stored) in &mut files.tensors {
                if name.starts_with(module) && stored.dtype == Dtype::F8_E4M3 {
                    let kind = EncodingKind::Fp8PerTensor { scale };
                    let encoding = Self { codes: stored.clone(), scales: scales.clone(), kind };
                    stored.dtype = Dtype::BF16;
                    stored.encoding = Some(Arc::new(encoding));
                }
            }
        }
    }

    fn fp8(files: &mut Checkpoint, name: &str) -> Option<(Self, Vec<usize>)> {
        let codes = files.tensors.remove(name).filter(|it| it.dtype == Dtype::F8_E4M3)?;
        let scales = files.tensors.remove(&format!("{name}{FP8_SCALES}"))?;
        let shape = codes.shape.clone();
        let (front, &[rows, cols]) = codes.shape.split_last_chunk()?;
        let kind = if scales.shape == [front, &[rows.div_ceil(SIDE), cols / SIDE]].concat() {
            EncodingKind::Fp8 { rows, cols }
        } else {
            EncodingKind::Fp8PerTensor { scale: only_scale(files, &scales)? }
        };
        let (module, _) = name.rsplit_once('.')?;
        files.tensors.remove(&format!("{module}.{FP8_INPUT_SCALE}"));
        let fits = cols.is_multiple_of(SIDE)
            && matches!(scales.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16);
        fits.then_some((Self { codes, scales, kind }, shape))
    }

    fn nf4(files: &mut Checkpoint, name: &str) -> Option<(Self, Vec<usize>)> {
        let ends = ["", NF4_STATE, ".quant_map", ".absmax", ".nested_quant_map", ".nested_absmax"];
        let [codes, state, table, scales, values, outer] =
            ends.map(|end| files.tensors.remove(&format!("{name}{end}")));
        let floats = |stored: Option<StoredTensor>, count: usize| {
            stored.filter(|it| it.dtype == Dtype::F32 && it.bytes.len() / 4 == count)
        };
        let state: QuantState = serde_json::from_slice(files.mapped(&state?)).ok()?;
        let count = state.shape[0].checked_mul(state.shape[1])?;
        let block = state.blocksize;
        let codes =
            codes.filter(|it| 2 * it.bytes.len() == count && count % Packing::Nf4.group() == 0)?;
        let is_nf4 =
            files.mapped(&floats(table, 16)?) == cast_slice::<_, u8>(&Packing::Nf4.table());
        let blocks = (is_nf4 && block > 0 && block.is_multiple_of(Packing::Nf4.group()))
            .then(|| count.div_ceil(block))?;
        let (scales, nested) = match state.nested_blocksize {
            None => (floats(scales, blocks)?, None),
            Some(block) => {
                let values = bytemuck::pod_collect_to_vec(files.mapped(&floats(values, 256)?));
                let outer = floats(outer, (block > 0).then(|| blocks.div_ceil(block))?)?;
                let scales =
                    scales.filter(|it| it.dtype == Dtype::U8 && it.bytes.len() == blocks)?;
                (
                    scales,
                    Some(Nested { values, scales: outer, block, offset: state.nested_offset? }),
                )
            }
        };
        Some((
            Self { codes, scales, kind: EncodingKind::Nf4 { block, nested } },
            state.shape.into(),
        ))
    }

    fn mxfp4(files: &mut Checkpoint, name: &str) -> Option<(Self, Vec<usize>)> {
        let [codes, scales] = [MXFP4_CODES, "_scales"].map(|end| {
            files.tensors.remove(&format!("{name}{end}")).filter(|it| it.dtype == Dtype::U8)
        });
        let codes = codes?;
        let scales = scales?;
        let [experts, cols, groups, 16] = codes.shape[..] else { return None };
        let rows = groups.checked_mul(Packing::Mxfp4.group())?;
        (scales.shape == codes.shape[..3]).then(|| {
            (
                Self { codes, scales, kind: EncodingKind::Mxfp4 { rows, cols } },
                vec![experts, rows, cols],
            )
        })
    }
}
