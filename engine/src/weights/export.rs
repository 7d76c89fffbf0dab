//! Trained weights as safetensors files, written as they are read, a piece at a time.

use std::cmp::Reverse;

use half::{bf16, f16};
use rpipe_devices::DType;
use safetensors::Dtype;
use serde_json::{Map, json};

use super::carried::CarriedTensor;
use super::folder::{Folder, Writer};
use super::layout::FileLayout;
use super::rounding::Rounding;
use super::transposed::TransposedMatrix;
use crate::batch;
use crate::error::{Error, Result};
use crate::tensors::Tensor;

/// The most bytes in a saved shard of several tensors, unless a test says otherwise.
pub(crate) const SHARD_BYTES: usize = 4 << 30;
/// Elements that are converted at a time.
const BATCH: usize = 1 << 16;
/// No working language model has a weight beyond f16's range. One that does overflows in use.
pub(crate) const LARGEST_WEIGHT: f32 = f16::MAX.to_f32_const();

/// What files call a float type.
pub(crate) fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::Bf16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        _ => Dtype::F32,
    }
}

/// The reverse of [`stored_as`].
pub(crate) fn float_type(stored: Dtype) -> DType {
    match stored {
        Dtype::BF16 => DType::Bf16,
        Dtype::F16 => DType::F16,
        _ => DType::F32,
    }
}

/// Whether no value is NaN, or larger in magnitude than `largest`.
pub(crate) fn is_within(values: &[f32], largest: f32) -> bool {
    // With no early exit, so that it is vectorised.
    values.iter().fold(true, |fits, value| fits & (value.abs() <= largest))
}

/// A tensor as a file is to have it.
pub(crate) struct Exported<'a, Key> {
    pub name: &'a str,
    /// The name whose draws round it.
    pub rounded_as: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    /// Its equal parts or its runs of rows, in order, each with the key by which a [`ValueSource`] finds it.
    pub parts: Vec<(Key, &'a Tensor)>,
    /// Whether they take turns, element by element.
    pub is_interleaved: bool,
}

/// Gives a tensor's values from an element on: at least one, and as many more as are at hand.
pub(crate) trait ValueSource<Key> {
    fn at(&mut self, tensor: &Exported<Key>, element: usize) -> Result<&[f32]>;

    /// A larger value means that the run has diverged.
    fn largest(&self, _: &Exported<Key>) -> f32 {
        f32::MAX
    }
}

impl<'a, Key> Exported<'a, Key> {
    /// All of one tensor.
    pub fn of(name: &'a str, dtype: Dtype, key: Key, tensor: &'a Tensor) -> Self {
        Self {
            name,
            rounded_as: name,
            dtype,
            shape: &tensor.shape,
            parts: vec![(key, tensor)],
            is_interleaved: false,
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    fn bytes(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }
}

/// A tensor as the header of a file has it.
struct FileEntry<'a, Key> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    contents: EntryContents<'a, Key>,
}

enum EntryContents<'a, Key> {
    Values(&'a Exported<'a, Key>),
    Transposed(&'a Exported<'a, Key>),
    Carried(&'a CarriedTensor),
}

/// `tensors` as files of this `layout` have them, then those that it carries, and its n-gram tables unless
/// `tensors` have those.
fn entries<'a, Key>(
    tensors: &'a [Exported<Key>],
    layout: &'a FileLayout,
) -> Vec<FileEntry<'a, Key>> {
    let own = tensors.iter().map(|tensor| {
        let mut entry = FileEntry {
            name: layout.stored_name(tensor.name),
            dtype: tensor.dtype,
            shape: tensor.shape.into(),
            bytes: tensor.bytes(),
            contents: EntryContents::Values(tensor),
        };
        if layout.is_transposed(tensor.name) {
            entry.shape.swap(1, 2);
            entry.contents = EntryContents::Transposed(tensor);
        }
        entry
    });
    let own = Vec::from_iter(own);
    let is_written = |table: &CarriedTensor| own.iter().any(|entry| entry.name == table.name);
    let tables = if layout.tables.iter().any(is_written) { &[] } else { &layout.tables[..] };
    let carried = layout.carried.iter().chain(tables).map(|carried| FileEntry {
        name: carried.name.clone(),
        dtype: carried.stored.dtype,
        shape: carried.stored.shape.clone(),
        bytes: carried.stored.bytes.len(),
        contents: EntryContents::Carried(carried),
    });
    own.into_iter().chain(carried).collect()
}

/// One file of just these tensors.
pub(crate) fn write_tensors<Key>(
    folder: &Folder,
    file: &str,
    tensors: &[Exported<Key>],
    values: &mut dyn ValueSource<Key>,
) -> Result<()> {
    write_file(folder, file, &entries(tensors, &FileLayout::default()), values)
}

/// The `safetensors` crate's writer wants each tensor whole, and a head can outgrow the budget.
fn write_file<Key>(
    folder: &Folder,
    file: &str,
    entries: &[FileEntry<Key>],
    values: &mut dyn ValueSource<Key>,
) -> Result<()> {
    // The widest types go first, which keeps every tensor aligned.
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for FileEntry { name, dtype, shape, bytes, .. } in &entries {
        header[name] =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes] });
        end += bytes;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');

    let mut file = folder.create(file)?;
    file.write(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
    for entry in entries {
        match entry.contents {
            EntryContents::Values(tensor) => encode(tensor, values, |bytes| file.write(bytes))?,
            EntryContents::Transposed(tensor) => write_transposed(&mut file, tensor, values)?,
            EntryContents::Carried(carried) => carried.copy_to(&mut file)?,
        }
    }
    file.finish()
}

/// Hands `put` a tensor's bytes. Rounds without bias, and refuses the values of a run that has diverged.
fn encode<Key>(
    exported @ Exported { name, dtype, .. }: &Exported<Key>,
    values: &mut dyn ValueSource<Key>,
    mut put: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut halves = vec![0u16; BATCH.min(exported.elements())];
    let of_type = if *dtype == Dtype::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
    let largest = values.largest(exported).min(of_type);
    let rounding =
        (*dtype != Dtype::F32).then(|| Rounding::new(exported.rounded_as, float_type(*dtype)));
    let mut done = 0;
    while done < exported.elements() {
        let values = values.at(exported, done)?;
        let values = &values[..values.len().min(exported.elements() - done).min(BATCH)];
        if !is_within(values, largest) {
            return Err(Error::Fault(format!(
                "the run has diverged: {name} is huge or not finite, so it is not saved; \
                     lower train.learning_rate"
            )));
        }
        put(match rounding {
            Some(rounding) => {
                rounding.round(values, done, &mut halves[..values.len()]);
                bytemuck::cast_slice(&halves[..values.len()])
            }
            None => bytemuck::cast_slice(values),
        })?;
        done += values.len();
    }
    Ok(())
}

/// Holds one of the stack's matrices at a time.
fn write_transposed<Key>(
    file: &mut Writer,
    tensor: &Exported<Key>,
    values: &mut dyn ValueSource<Key>,
) -> Result<()> {
    let matrix = TransposedMatrix::of(tensor.shape, tensor.dtype.bitsize() / 8);
    let mut held = Vec::with_capacity(matrix.bytes() + BATCH * size_of::<f32>());
    encode(tensor, values, |bytes| {
        held.extend_from_slice(bytes);
        while held.len() >= matrix.bytes() {
            matrix.write(&held[..matrix.bytes()], file)?;
            held.drain(..matrix.bytes());
        }
        Ok(())
    })
}

/// A model in the `layout` of the files that it came from: one file if `shard_bytes` hold all the
/// tensors, and otherwise shards with their index.
pub(crate) fn write_model<Key>(
    folder: &Folder,
    tensors: &[Exported<Key>],
    layout: &FileLayout,
    values: &mut dyn ValueSource<Key>,
    shard_bytes: usize,
) -> Result<()> {
    let entries = entries(tensors, layout);
    let shards = batch::group(entries.iter().map(|entry| entry.bytes), shard_bytes);
    if shards.len() == 1 {
        return write_file(folder, "model.safetensors", &entries, values);
    }
    let mut weight_map = Map::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        let entries = &entries[shard.clone()];
        write_file(folder, &file, entries, values)?;
        weight_map.extend(entries.iter().map(|entry| (entry.name.clone(), json!(file))));
    }
    let total_size: usize = entries.iter().map(|entry| entry.bytes).sum();
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    folder.put("model.safetensors.index.json", format!("{index:#}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Checkpoint;

    /// Four of one value at a time.
    impl ValueSource<usize> for [f32; 4] {
        fn at(&mut self, _: &Exported<usize>, _: usize) -> Result<&[f32]> {
            Ok(self)
        }
    }

    #[test]
    fn shards_read_back_rounded_to_each_tensors_type() {
        let value = 1.0 + 1.0 / 512.0 + 1.0 / 65536.0;
        let tensor = &Tensor::alone("", vec![3, 3]);
        let tensors = [("a", Dtype::F16), ("b", Dtype::F32), ("c", Dtype::BF16)]
            .map(|(name, dtype)| Exported::of(name, dtype, 0, tensor));
        let folder = tempfile::tempdir().unwrap();
        write_model(
            &Folder::new(folder.path()),
            &tensors,
            &FileLayout::default(),
            &mut [value; 4],
            54,
        )
        .unwrap();
        assert!(folder.path().join("model-00002-of-00002.safetensors").exists());

        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let in_f16 = [1.0 + 2.0 / 1024.0, 1.0 + 3.0 / 1024.0];
        for (name, neighbours) in
            [("a", in_f16), ("b", [value; 2]), ("c", [1.0, 1.0 + 1.0 / 128.0])]
        {
            let mut found = [0.0; 9];
            checkpoint.read(name, 0, &mut found);
            assert!(found.iter().all(|it| neighbours.contains(it)), "{name}: {found:?}");
        }
    }
}
