//! A GGUF tensor as slabs of a model's own tensors, each small enough to be held.

use std::iter::once;
use std::ops::Range;
use std::rc::Rc;

/// About the most values in a slab of several rows.
const SLAB_VALUES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct GgufTensor {
    pub name: String,
    /// In PyTorch's order.
    pub shape: Vec<usize>,
    pub slabs: Vec<Slab>,
    /// What becomes of each value.
    pub map: Option<Rc<dyn Fn(f32) -> f32>>,
    /// Whether llama.cpp needs it in f32, though it is no vector.
    pub is_exact: bool,
}

/// Whole rows of a [`GgufTensor`].
#[derive(Clone)]
pub(crate) enum Slab {
    Given(Vec<f32>),
    Stored { tensor: Rc<str>, elements: Range<usize>, order: Option<SlabOrder> },
}

/// Which of some stored elements a slab has, and in what order.
#[derive(Clone)]
pub(crate) struct SlabOrder {
    pub count: usize,
    /// From the slab's element to the stored one.
    pub source: Rc<dyn Fn(usize) -> usize>,
}

/// A tensor of the model, as a matrix.
#[derive(Clone)]
pub(crate) struct StoredRows {
    pub tensor: Rc<str>,
    pub shape: Vec<usize>,
    pub width: usize,
}

impl GgufTensor {
    pub fn new(name: String, shape: Vec<usize>, slabs: Vec<Slab>) -> Self {
        Self { name, shape, slabs, map: None, is_exact: false }
    }

    pub fn mapped(self, map: impl Fn(f32) -> f32 + 'static) -> Self {
        Self { map: Some(Rc::new(map)), ..self }
    }

    pub fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }
}

impl SlabOrder {
    pub fn new(count: usize, source: impl Fn(usize) -> usize + 'static) -> Self {
        Self { count, source: Rc::new(source) }
    }
}

impl StoredRows {
    pub fn count(&self) -> usize {
        self.shape.iter().product::<usize>() / self.width
    }

    /// All of it, as it is.
    pub fn whole(&self, name: String) -> GgufTensor {
        GgufTensor::new(name, self.shape.clone(), self.rows(once(0..self.count())))
    }

    /// Some runs of its rows, as they are.
    pub fn rows(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Vec<Slab> {
        let step = SLAB_VALUES.div_ceil(self.width);
        let cut = |run: Range<usize>| {
            run.clone().step_by(step).map(move |row| row..run.end.min(row + step))
        };
        runs.into_iter().flat_map(cut).map(|rows| self.slab(rows, None)).collect()
    }

    /// All its rows, with each group of `size` in another `order`.
    pub fn groups(&self, size: usize, order: &SlabOrder) -> Vec<Slab> {
        let group = |first| self.slab(first..first + size, Some(order.clone()));
        (0..self.count()).step_by(size).map(group).collect()
    }

    fn slab(&self, rows: Range<usize>, order: Option<SlabOrder>) -> Slab {
        let elements = rows.start * self.width..rows.end * self.width;
        Slab::Stored { tensor: Rc::clone(&self.tensor), elements, order }
    }
}
