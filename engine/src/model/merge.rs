//! An adapter added into its base checkpoint, a tile at a time: `W + scale · B·A`, summed in f32 and
//! rounded once, without bias.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use rpipe_devices::cpu::{self, Cpu};
use rpipe_devices::{
    DType, Device, HostArena, HostBuffer, Matrix, Op, Region, Stream, StreamRole, Sums, Write,
};
use safetensors::Dtype;

use super::loaded::LoadedModel;
use crate::adapters::dora;
use crate::adapters::lora::{self, Lora};
use crate::arch::Architecture;
use crate::error::{Error, Result};
use crate::tensors::{Part, Piece, Tensor};
use crate::units::weights::Adapted;
use crate::weights::export::{self, Exported, LARGEST_WEIGHT, SHARD_BYTES, ValueSource};
use crate::weights::folder::Folder;

/// The most values in a tile of `W`, or in a piece of `A` or of `B`.
const TILE: usize = 1 << 20;
const TILE_BYTES: usize = TILE * size_of::<f32>();
/// The most values that are held of an interleaved tensor, all of which must be read for any of its parts.
const DEINTERLEAVED: usize = 8 * TILE;
/// More than a tensor takes in a file's header and in the index together.
const ENTRY_BYTES: usize = 512;

/// A merge that has been checked, and not yet written.
pub struct Merge {
    tensors: Vec<(Tensor, Dtype)>,
    unties: bool,
    tiles: Tiles,
}

/// Makes the merged values, in memory whose size depends on no tensor's.
struct Tiles {
    loaded: LoadedModel,
    /// For each stored tensor with an adapter, that of each of its parts, with the unit.
    adapted: HashMap<String, Vec<(usize, Adapted)>>,
    stream: Box<dyn Stream>,
    host: HostBuffer,
    /// For a tile of the base weights, and of LoRA's two matrices.
    of_w: Region,
    of_b: Region,
    of_a: Region,
    values: Vec<f32>,
    /// The number of the tensor that `values` are from, and their elements in it.
    held_tensor: usize,
    held_elements: Range<usize>,
    /// The later first. There are two, as files that have each expert apart take turns at its projections.
    deinterleaved: [Deinterleaved; 2],
}

/// Some consecutive parts of an interleaved tensor, one after another.
#[derive(Default)]
struct Deinterleaved {
    name: String,
    parts: Range<usize>,
    values: Vec<f32>,
}

impl Deinterleaved {
    /// The values of `tensor`, if it is such a part and is small enough.
    fn get(&mut self, loaded: &mut LoadedModel, tensor: &Tensor) -> Result<Option<&[f32]>> {
        let each = tensor.elements.len();
        let part =
            tensor.part.as_ref().filter(|it| it.whole.is_interleaved && each <= DEINTERLEAVED);
        let Some(Part { whole, index }) = part else { return Ok(None) };
        if self.name != whole.name || !self.parts.contains(index) {
            let first = index - index % (DEINTERLEAVED / each);
            let wanted = first..whole.parts.min(first + DEINTERLEAVED / each);
            let parts = wanted.clone().map(|index| Part { whole: Arc::clone(whole), index });
            let parts = Vec::from_iter(parts);
            let pieces = (parts.iter().enumerate())
                .map(|(at, part)| Piece { part: Some(part), ..tensor.piece(0..each, at * each) });
            self.values.resize(parts.len() * each, 0.0);
            let out = bytemuck::cast_slice_mut(&mut self.values);
            loaded.read(&Vec::from_iter(pieces), out, DType::F32)?;
            self.name = whole.name.clone();
            self.parts = wanted;
        }
        Ok(Some(&self.values[(index - self.parts.start) * each..][..each]))
    }
}

impl Merge {
    /// Decides which tensors the merged model has: the checkpoint's, and a head that is no longer tied.
    /// They are in `dtype`, or else in the checkpoint's types.
    pub fn new(mut loaded: LoadedModel, dtype: Option<DType>) -> Result<Self> {
        loaded.layout().check_unquantized("merge into the unquantised model, with --base")?;
        // So that only the adapter's part is left to chance.
        loaded.widens_to_bf16 = dtype != Some(DType::F32);
        let mut tensors = Vec::new();
        let arch = loaded.model.architecture().clone();
        for (name, stored) in &loaded.stored {
            if !arch.names.is_derived(name) && !arch.names.is_of_ngram_hash(name) {
                let mut shape = stored.shape.clone();
                if arch.names.is_table(name) {
                    shape[0] = arch.vocabulary;
                }
                tensors.push((Tensor::alone(name, shape), stored.dtype));
            }
        }
        let mut adapted = HashMap::<_, Vec<_>>::new();
        for (unit, weights) in loaded.model.units.iter().map(|unit| unit.weights()).enumerate() {
            for &it in &weights.adapted {
                let Tensor { name, part, .. } = &weights.frozen.list[it.base];
                let whole = part.as_ref().filter(|_| !loaded.stored.contains_key(name));
                let name = whole.map_or(name, |part| &part.whole.name);
                adapted.entry(name.clone()).or_default().push((unit, it));
            }
        }
        let device = Cpu::open(cpu::CpuOptions::default())?;
        let region = || device.alloc(TILE_BYTES);
        let mut tiles = Tiles {
            loaded,
            adapted,
            stream: device.stream(StreamRole::Compute)?,
            host: HostArena::new(TILE_BYTES)?.take(TILE_BYTES),
            of_w: region()?,
            of_b: region()?,
            of_a: region()?,
            values: Vec::new(),
            held_tensor: 0,
            held_elements: 0..0,
            deinterleaved: Default::default(),
        };
        let elements = arch.vocabulary * arch.hidden;
        let unties = arch.head.is_tied
            && (tiles.adapted.contains_key(arch.names.head)
                || tiles.loaded.replaces_a_table() && tiles.tables_differ(elements)?);
        if unties && !tiles.loaded.stored.contains_key(arch.names.head) {
            let head = Tensor::alone(arch.names.head, vec![arch.vocabulary, arch.hidden]);
            tensors.push((head, tiles.loaded.stored[arch.names.embedding].dtype));
        }
        if let Some(dtype) = dtype {
            tensors.iter_mut().for_each(|(_, stored)| *stored = export::stored_as(dtype));
        }
        Ok(Self { tensors, unties, tiles })
    }

    /// The type of the merged model, going by its embedding.
    pub fn dtype(&self) -> DType {
        let names = self.tiles.loaded.model.architecture().names;
        let embedding = self.tensors.iter().find(|(tensor, _)| tensor.name == names.embedding);
        embedding.map_or(DType::F32, |(_, stored)| export::float_type(*stored))
    }

    /// Whether the base's head is tied to its embedding, and the merged model's is not.
    pub fn unties(&self) -> bool {
        self.unties
    }

    /// The most bytes that [`Merge::write`] will write.
    pub fn bytes(&self) -> u64 {
        let each = self.tensors.iter().map(|(t, dtype)| t.elements.len() * dtype.bitsize() / 8);
        let layout = self.tiles.loaded.layout();
        let each = each.chain(layout.carried_bytes());
        each.map(|bytes| (bytes + ENTRY_BYTES) as u64).sum()
    }

    /// Writes the safetensors files into `folder`. `progress` is told the bytes so far, and may end it.
    pub fn write(
        &mut self,
        folder: &Folder,
        progress: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let names = self.tiles.loaded.model.architecture().names;
        let exported = self.tensors.iter().enumerate().map(|(number, (tensor, dtype))| Exported {
            rounded_as: names.rounded_as(&tensor.name),
            ..Exported::of(&tensor.name, *dtype, number, tensor)
        });
        let layout = self.tiles.loaded.layout();
        let values = &mut ReportedTiles { tiles: &mut self.tiles, bytes: 0, progress };
        export::write_model(folder, &exported.collect::<Vec<_>>(), &layout, values, SHARD_BYTES)
    }

    /// Its architecture, with any tokens that the adapter adds.
    pub fn architecture(&self) -> &Architecture {
        self.tiles.loaded.model.architecture()
    }

    /// The shape of each of its tensors.
    pub(crate) fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        self.tensors.iter().map(|(tensor, _)| (tensor.name.clone(), tensor.shape.clone())).collect()
    }

    /// Fills `values` with some merged `elements` of one of those, which start a row.
    pub(crate) fn read(
        &mut self,
        name: &str,
        elements: Range<usize>,
        values: &mut Vec<f32>,
    ) -> Result<()> {
        let number = self.tensors.iter().position(|(tensor, _)| tensor.name == name);
        let number = number.ok_or_else(|| Error::Fault(format!("the model has no {name}")))?;
        values.clear();
        while values.len() < elements.len() {
            let more =
                self.tiles.at(number, &self.tensors[number].0, elements.start + values.len())?;
            values.extend_from_slice(&more[..more.len().min(elements.len() - values.len())]);
        }
        Ok(())
    }

    /// The weights that are being merged.
    pub fn loaded(&self) -> &LoadedModel {
        &self.tiles.loaded
    }
}

impl Tiles {
    /// Reads some elements of a tensor into `host`.
    fn read(&mut self, name: &str, elements: Range<usize>) -> Result<()> {
        let pieces = [Piece::of(name, elements, 0)];
        self.host.write(|out| self.loaded.read(&pieces, out, DType::F32))
    }

    /// Copies the first `count` values of `host` into `values`.
    fn keep(&mut self, count: usize) {
        self.values.clear();
        self.host
            .read(|bytes| self.values.extend_from_slice(&bytemuck::cast_slice(bytes)[..count]));
    }

    fn tables_differ(&mut self, elements: usize) -> Result<bool> {
        let names = self.loaded.model.architecture().names;
        for start in (0..elements).step_by(TILE) {
            let tile = start..elements.min(start + TILE);
            self.read(names.head, tile.clone())?;
            self.keep(tile.len());
            self.read(names.embedding, tile)?;
            if !self.host.read(|bytes| bytes.starts_with(bytemuck::cast_slice(&self.values))) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Brings some rows and columns of a matrix to one of the regions. It is `width` wide, and starts
    /// at the element `first` of `tensor`.
    fn load(
        &mut self,
        region: Region,
        (tensor, first, width): (&Tensor, usize, usize),
        rows: &Range<usize>,
        cols: &Range<usize>,
    ) -> Result<Matrix> {
        let piece = |row: usize, count: usize| {
            let start = first + row * width + cols.start;
            tensor.piece(start..start + count * cols.len(), (row - rows.start) * cols.len())
        };
        let pieces = match cols.len() == width {
            true => vec![piece(rows.start, rows.len())],
            false => rows.clone().map(|row| piece(row, 1)).collect(),
        };
        let interleaved = tensor.part.as_ref().filter(|part| part.whole.is_interleaved);
        if interleaved.is_some_and(|part| part.whole.name != self.deinterleaved[0].name) {
            self.deinterleaved.swap(0, 1);
        }
        match self.deinterleaved[0].get(&mut self.loaded, tensor)? {
            Some(values) => self.host.write(|out| {
                let out: &mut [f32] = bytemuck::cast_slice_mut(out);
                for Piece { elements, at, .. } in pieces {
                    out[at..][..elements.len()].copy_from_slice(&values[elements]);
                }
            }),
            None => self.host.write(|out| self.loaded.read(&pieces, out, DType::F32))?,
        }
        let bytes = rows.len() * cols.len() * size_of::<f32>();
        self.stream.upload(region.slice(0..bytes), &self.host, 0)?;
        self.stream.record()?.synchronize()?;
        Ok(region.matrix(rows.len(), cols.len(), DType::F32))
    }

    /// Puts in `host` the merged values of an adapted tensor from `start` on, and says how many.
    /// A tile is whole rows of one of its parts, or a piece of one row that is longer than a tile.
    fn add(&mut self, tensor: &Tensor, start: usize) -> Result<usize> {
        let model = Arc::clone(&self.loaded.model);
        let parts = &self.adapted[&tensor.name];
        let each = tensor.elements.len() / parts.len();
        let (unit, Adapted { a, b, first_row, is_transposed, .. }) = parts[start / each];
        let [a, b] = [a, b].map(|at| &model.units[unit].weights().trained.list[at]);
        let scale = model.lora().map_or(0.0, Lora::scale);
        let rank = a.shape[0];
        let inputs = a.shape[1];
        let a = (a, 0, inputs);
        let b = (b, first_row * rank, rank);

        let width = if is_transposed { each / inputs } else { inputs };
        let row = start % each / width;
        let col = start % width;
        let count = if col == 0 { (TILE / width.max(rank)).max(1) } else { 1 };
        let rows = row..(each / width).min(row + count);
        let cols = col..width.min(col + TILE);
        let Self { of_w, of_b, of_a, .. } = *self;

        let out = self.load(of_w, (tensor, start - start % each, width), &rows, &cols)?;
        let step = TILE / cols.len();
        for ranks in (0..rank).step_by(step).map(|first| first..rank.min(first + step)) {
            let (outputs, inputs) = if is_transposed { (&cols, &rows) } else { (&rows, &cols) };
            let up = self.load(of_b, b, outputs, &ranks)?;
            let down = self.load(of_a, a, &ranks, inputs)?;
            let (a, b) = if is_transposed { (down.t(), up.t()) } else { (up.into(), down.into()) };
            self.stream.run(Op::MatMul { out, a, b, scale, write: Write::Add, sums: Sums::F32 })?;
        }
        let count = rows.len() * cols.len();
        self.stream.download(&self.host, 0, of_w.slice(0..count * size_of::<f32>()))?;
        self.stream.record()?.synchronize()?;
        if model.lora().is_some_and(|lora| lora.use_dora) {
            self.set_magnitudes(&tensor.name, rows, count / width)?;
        }
        Ok(count)
    }

    /// Gives some rows of a weight, which are in `host`, the norms that DoRA has trained.
    fn set_magnitudes(
        &mut self,
        weight: &str,
        rows: Range<usize>,
        whole_rows: usize,
    ) -> Result<()> {
        if whole_rows < rows.len() {
            let problem = format!("the rows of {weight} are too long to merge DoRA into");
            return Err(Error::setup(problem, "merge it with PEFT's merge_and_unload"));
        }
        let width = self.loaded.stored[weight].shape[1];
        let name = lora::magnitude_name(weight.trim_end_matches(".weight"));
        let mut magnitudes = vec![0f32; rows.len()];
        let out = bytemuck::cast_slice_mut(&mut magnitudes);
        self.loaded.read(&[Piece::of(&name, rows, 0)], out, DType::F32)?;
        self.host.write(|bytes| {
            for (row, magnitude) in
                bytemuck::cast_slice_mut(bytes).chunks_mut(width).zip(magnitudes)
            {
                let norm = dora::norm(row);
                let gain = if norm == 0.0 { 0.0 } else { magnitude / norm };
                row.iter_mut().for_each(|value| *value *= gain);
            }
        });
        Ok(())
    }

    fn holds(&self, number: usize, element: usize) -> bool {
        self.held_tensor == number && self.held_elements.contains(&element)
    }

    /// The values of the tensor with this `number`, from `element` to the end of a tile.
    fn at(&mut self, number: usize, tensor: &Tensor, element: usize) -> Result<&[f32]> {
        if !self.holds(number, element) {
            self.advance(number, tensor, element)?;
        }
        Ok(&self.values[element - self.held_elements.start..])
    }

    /// Makes the tile that starts at `element`.
    fn advance(&mut self, number: usize, tensor: &Tensor, element: usize) -> Result<()> {
        let name = &tensor.name;
        let count = if self.adapted.contains_key(name) {
            self.add(tensor, element)?
        } else {
            let count = TILE.min(tensor.elements.len() - element);
            self.read(name, element..element + count)?;
            count
        };
        self.keep(count);
        self.held_tensor = number;
        self.held_elements = element..element + count;
        if export::is_within(&self.values, LARGEST_WEIGHT) {
            return Ok(());
        }
        Err(Error::setup(
            format!("the merged {name} is huge or not finite"),
            "merge an adapter whose run did not diverge, such as an earlier checkpoint",
        ))
    }
}

/// Tiles, with a report after each.
struct ReportedTiles<'a> {
    tiles: &'a mut Tiles,
    bytes: u64,
    progress: &'a mut dyn FnMut(u64) -> Result<()>,
}

impl ValueSource<usize> for ReportedTiles<'_> {
    fn at(&mut self, exported: &Exported<usize>, element: usize) -> Result<&[f32]> {
        let (number, tensor) = exported.parts[0];
        if !self.tiles.holds(number, element) {
            (self.progress)(self.bytes)?;
            self.tiles.advance(number, tensor, element)?;
            self.bytes += (self.tiles.values.len() * exported.dtype.bitsize() / 8) as u64;
        }
        self.tiles.at(number, tensor, element)
    }
}
