//! A merged model as one GGUF file, written a slab at a time, and rounded once from the f32 sums.

use rpipe_devices::DType;

use super::merge::Merge;
use crate::error::Result;
use crate::families::gguf;
use crate::gguf::format::{self, ALIGNMENT, GgufEntry, GgufMetadata, GgufType, GgufValue};
use crate::gguf::tensor::{GgufTensor, Slab, SlabOrder};
use crate::weights::folder::Folder;
use crate::weights::rounding::Rounding;

/// The version of llama.cpp's quantised types.
const QUANTIZATION_VERSION: u32 = 2;

/// An export that has been checked, and not yet written.
pub struct GgufExport {
    merge: Merge,
    header: Vec<u8>,
    tensors: Vec<GgufTensor>,
    kind: GgufType,
}

impl GgufExport {
    /// `metadata` must have that of [`Architecture::gguf_metadata`](crate::Architecture::gguf_metadata). The
    /// matrices are in `kind`.
    pub fn new(merge: Merge, mut metadata: GgufMetadata, kind: GgufType) -> Result<Self> {
        let arch = merge.architecture();
        let ngrams = merge.loaded().ngram_tables();
        let tensors = gguf::tensors(arch, &merge.shapes(), &ngrams.shard_names())?;
        metadata.extend(ngrams.first_hash().into_iter().flat_map(gguf::hash_metadata));
        metadata.push(("general.file_type".into(), GgufValue::U32(kind.file_type())));
        metadata
            .push(("general.quantization_version".into(), GgufValue::U32(QUANTIZATION_VERSION)));
        let entries = Vec::from_iter(tensors.iter().map(|tensor| entry(tensor, kind)));
        Ok(Self { header: format::header(&metadata, &entries), merge, tensors, kind })
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        let each =
            self.tensors.iter().map(|it| entry(it, self.kind).bytes().next_multiple_of(ALIGNMENT));
        (self.header.len() + each.sum::<usize>()) as u64
    }

    /// Writes it into `folder`. `progress` is told the bytes so far, and may end it.
    pub fn write(
        &mut self,
        folder: &Folder,
        name: &str,
        progress: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let mut file = folder.create(name)?;
        file.write(&self.header)?;
        let mut written = self.header.len();
        let mut values = Vec::new();
        let mut bytes = Vec::new();
        for tensor in &self.tensors {
            let kind = entry(tensor, self.kind).kind;
            let mut first = 0;
            for slab in &tensor.slabs {
                progress(written as u64)?;
                read(&mut self.merge, slab, &mut values)?;
                if let Some(map) = &tensor.map {
                    values.iter_mut().for_each(|value| *value = map(*value));
                }
                encode(&tensor.name, kind, &values, first, &mut bytes);
                file.write(&bytes)?;
                first += values.len();
                written += bytes.len();
            }
            assert_eq!(
                first,
                tensor.shape.iter().product::<usize>(),
                "the slabs of {}",
                tensor.name
            );
            let padded = written.next_multiple_of(ALIGNMENT);
            file.write(&vec![0; padded - written])?;
            written = padded;
        }
        file.finish()
    }
}

fn entry(tensor: &GgufTensor, kind: GgufType) -> GgufEntry<'_> {
    let kind = match tensor.shape[..] {
        [_, .., width] if !tensor.is_exact => kind.for_rows_of(width),
        _ => GgufType::F32,
    };
    GgufEntry { name: &tensor.name, shape: &tensor.shape, kind }
}

fn read(merge: &mut Merge, slab: &Slab, values: &mut Vec<f32>) -> Result<()> {
    match slab {
        Slab::Given(given) => values.clone_from(given),
        Slab::Stored { tensor, elements, order } => {
            merge.read(tensor, elements.clone(), values)?;
            if let Some(SlabOrder { count, source }) = order {
                *values = (0..*count).map(|at| values[source(at)]).collect();
            }
        }
    }
    Ok(())
}

/// `values` are those of the tensor `name` from the element `first` on. To 16 bits they are rounded without
/// bias, as the base's weights lie on that grid. They do not lie on q8_0's, so there the nearest will do.
fn encode(name: &str, kind: GgufType, values: &[f32], first: usize, bytes: &mut Vec<u8>) {
    bytes.clear();
    let dtype = match kind {
        GgufType::F32 => return bytes.extend_from_slice(bytemuck::cast_slice(values)),
        GgufType::Q8 => return format::encode_q8(values, bytes),
        GgufType::F16 => DType::F16,
        GgufType::Bf16 => DType::Bf16,
    };
    let mut halves = vec![0; values.len()];
    Rounding::new(name, dtype).round(values, first, &mut halves);
    bytes.extend_from_slice(bytemuck::cast_slice(&halves));
}
