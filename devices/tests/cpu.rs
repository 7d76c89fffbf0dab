//! The CPU's tiled operations against plain f64 loops, at sizes that cross every tile border.

use std::num::NonZeroUsize;

use rpipe_devices::cpu::{Cpu, Options};
use rpipe_devices::{
    Attention, DType, Device, HostArena, Matrix, Op, Operand, Region, Stream, StreamRole, Write,
    random,
};

struct Bench {
    device: Cpu,
    stream: Box<dyn Stream>,
    draws: u64,
}

/// A matrix on the device, and the values that it started with.
struct Filled {
    region: Region,
    matrix: Matrix,
    values: Vec<f32>,
}

impl Filled {
    fn at(&self, row: usize, col: usize) -> f64 {
        self.values[row * self.matrix.cols() + col].into()
    }
}

impl Bench {
    fn new(threads: usize) -> Self {
        let options = Options { threads: NonZeroUsize::new(threads), ..Options::default() };
        let device = Cpu::open(options).unwrap();
        Self { stream: device.stream(StreamRole::Compute).unwrap(), device, draws: 0 }
    }

    fn filled(&mut self, cols: usize, dtype: DType, values: &[f32]) -> Filled {
        let bytes = values.len() * dtype.size();
        let host = HostArena::new(bytes).unwrap().take(bytes);
        host.write(|bytes| dtype.encode(values, bytes));
        let region = self.device.alloc(bytes).unwrap();
        self.stream.upload(region, &host, 0).unwrap();
        let values = host.read(|bytes| dtype.decode(bytes));
        Filled { region, matrix: region.matrix(values.len() / cols, cols, dtype), values }
    }

    fn random(&mut self, rows: usize, cols: usize, dtype: DType) -> Filled {
        self.draws += 1;
        let values = (0..rows * cols).map(|index| 2.0 * random::signed(self.draws, index as u64));
        let values: Vec<_> = values.collect();
        self.filled(cols, dtype, &values)
    }

    fn nan(&mut self, rows: usize, cols: usize) -> Filled {
        self.filled(cols, DType::F32, &vec![f32::NAN; rows * cols])
    }

    fn read(&mut self, filled: &Filled) -> Vec<f32> {
        let host = HostArena::new(filled.region.bytes()).unwrap().take(filled.region.bytes());
        self.stream.download(&host, 0, filled.region).unwrap();
        self.stream.record().unwrap().synchronize().unwrap();
        host.read(|bytes| filled.matrix.dtype().decode(bytes))
    }
}

fn assert_close(what: &str, found: &[f32], expected: &[f64], limit: f64) {
    assert_eq!(found.len(), expected.len());
    let largest = expected.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (f64::from(found) - expected).abs() <= limit * largest;
        assert!(close, "{what}: element {index} is {found}, not {expected}");
    }
}

fn products(threads: usize) -> Vec<Vec<f32>> {
    let mut bench = Bench::new(threads);
    let mut results = Vec::new();
    let types = [[DType::F32; 2], [DType::Bf16; 2], [DType::Bf16, DType::F32]];
    for (m, n, k) in [(1, 1, 1), (37, 3, 700), (13, 409, 65), (340, 50, 33)] {
        for (case, [input, output]) in (0..8).flat_map(|case| types.map(|pair| (case, pair))) {
            let [flip_a, flip_b, add] = [1, 2, 4].map(|bit| case & bit != 0);
            let mut factor = |rows, cols, flip| {
                let (rows, cols) = if flip { (cols, rows) } else { (rows, cols) };
                let stored = bench.random(rows, cols + 3, input);
                let view = stored.matrix.col_range(0..cols);
                let at = move |r, c| if flip { stored.at(c, r) } else { stored.at(r, c) };
                (if flip { view.t() } else { Operand::Plain(view) }, at)
            };
            let ((a, a_at), (b, b_at)) = (factor(m, k, flip_a), factor(k, n, flip_b));
            let out = bench.random(m, n, output);
            let write = if add { Write::Add } else { Write::Set };
            bench
                .stream
                .run(Op::MatMul {
                    out: out.matrix,
                    a,
                    b,
                    scale: 0.3,
                    write,
                    sums: rpipe_devices::Sums::F32,
                })
                .unwrap();

            let expected = (0..m * n).map(|index| {
                let (row, col) = (index / n, index % n);
                let sum: f64 = (0..k).map(|inner| a_at(row, inner) * b_at(inner, col)).sum();
                0.3 * sum + if add { out.at(row, col) } else { 0.0 }
            });
            let found = bench.read(&out);
            let limit = if output == DType::Bf16 { 4e-3 } else { 3e-6 };
            let what = format!("{m}×{n}×{k}, case {case}, {input:?} to {output:?}");
            assert_close(&what, &found, &expected.collect::<Vec<_>>(), limit);
            results.push(found);
        }
    }
    results
}

#[test]
fn products_are_right_and_ignore_the_thread_count() {
    assert!(products(1) == products(5));
}

fn attention(
    threads: usize,
    heads: usize,
    kv_heads: usize,
    window: Option<usize>,
) -> Vec<Vec<f32>> {
    let (dim, examples) = (10, [0..1, 1..301, 301..334]);
    let (tokens, wide, narrow) = (334, heads * dim, kv_heads * dim);
    let mut bench = Bench::new(threads);
    let bounds = examples.iter().flat_map(|e| [e.start as f32, e.end as f32].repeat(e.len()));
    let bounds = bench.filled(2, DType::U32, &bounds.collect::<Vec<_>>());
    let [q, d_out, k, v] =
        [wide, wide, narrow, narrow].map(|c| bench.random(tokens, c, DType::F32));
    let results = [wide, wide, narrow, narrow].map(|cols| bench.nan(tokens, cols));
    let [out, dq, dk, dv] = results.each_ref().map(|filled| filled.matrix);
    let [lse, delta] = [(); 2].map(|()| bench.nan(heads, tokens).matrix);
    let [qm, km, vm, bounds] = [&q, &k, &v, &bounds].map(|filled| filled.matrix);
    let forward = Attention { out, lse, q: qm, k: km, v: vm, bounds, head_dim: dim, window };
    bench.stream.run(Op::Attention(forward)).unwrap();
    let backward = Op::AttentionBackward { forward, d_out: d_out.matrix, dq, dk, dv, delta };
    bench.stream.run(backward).unwrap();

    let mut expected = [wide, wide, narrow, narrow].map(|cols| vec![0.0; tokens * cols]);
    let [out, dq, dk, dv] = &mut expected;
    let scale = 1.0 / (dim as f64).sqrt();
    for (i, head) in (0..tokens).flat_map(|i| (0..heads).map(move |head| (i, head))) {
        let (own, shared) = (head * dim, head / (heads / kv_heads) * dim);
        let start = examples.iter().find(|example| example.contains(&i)).unwrap().start;
        let seen = start.max((i + 1).saturating_sub(window.unwrap_or(tokens)))..=i;
        let dot = |a: &Filled, b: &Filled, j| -> f64 {
            (0..dim).map(|d| a.at(i, own + d) * b.at(j, shared + d)).sum()
        };
        let total: f64 = seen.clone().map(|j| (scale * dot(&q, &k, j)).exp()).sum();
        let weight = |j| (scale * dot(&q, &k, j)).exp() / total;
        let mean: f64 = seen.clone().map(|j| weight(j) * dot(&d_out, &v, j)).sum();
        for j in seen {
            let weight = weight(j);
            let d_score = scale * weight * (dot(&d_out, &v, j) - mean);
            for d in 0..dim {
                out[i * wide + own + d] += weight * v.at(j, shared + d);
                dq[i * wide + own + d] += d_score * k.at(j, shared + d);
                dk[j * narrow + shared + d] += d_score * q.at(i, own + d);
                dv[j * narrow + shared + d] += weight * d_out.at(i, own + d);
            }
        }
    }
    let found: Vec<_> = results.iter().map(|filled| bench.read(filled)).collect();
    for ((name, found), expected) in ["out", "dq", "dk", "dv"].iter().zip(&found).zip(&expected) {
        assert_close(&format!("{name}, window {window:?}"), found, expected, 1e-5);
    }
    found
}

#[test]
fn attention_is_right_and_ignores_the_thread_count() {
    for (heads, kv_heads, window) in [(6, 2, None), (2, 2, Some(140)), (5, 1, Some(7))] {
        assert!(attention(1, heads, kv_heads, window) == attention(3, heads, kv_heads, window));
    }
}

#[test]
fn a_stream_refuses_wrong_shapes_and_the_memory_of_another_device() {
    let (mut bench, mut other) = (Bench::new(1), Bench::new(1));
    let (out, x) = (bench.nan(2, 3).matrix, bench.nan(3, 2).matrix);
    assert!(bench.stream.run(Op::Copy { out, x }).is_err());
    assert!(other.stream.run(Op::Zero { out }).is_err());
}

#[test]
fn an_index_outside_its_matrix_fails_the_next_event() {
    let mut bench = Bench::new(1);
    let (out, x) = (bench.nan(1, 3).matrix, bench.nan(2, 3).matrix);
    let rows = bench.filled(1, DType::U32, &[2.0]).matrix;
    bench.stream.run(Op::Gather { out, x, rows }).unwrap();
    let failure = bench.stream.record().unwrap().synchronize().unwrap_err();
    assert!(failure.to_string().contains("outside its matrix"), "{failure}");
}
