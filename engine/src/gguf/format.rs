//! GGUF, version 3: a header of metadata and tensors' places, and then their values.

use half::f16;

/// Every tensor starts on a multiple of this.
pub(crate) const ALIGNMENT: usize = 32;
/// The values that share a scale in q8_0.
const Q8_BLOCK: usize = 32;

/// Keys and their values, in order.
pub type GgufMetadata = Vec<(String, GgufValue)>;

/// A value of the metadata.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are the format's own types")]
pub enum GgufValue {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    U64(u64),
    /// Of one type.
    List(Vec<GgufValue>),
}

/// The type of a tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the format's own types")]
pub enum GgufType {
    F32,
    F16,
    Bf16,
    Q8,
}

/// A tensor as the header has it.
pub(crate) struct GgufEntry<'a> {
    pub name: &'a str,
    /// In PyTorch's order.
    pub shape: &'a [usize],
    pub kind: GgufType,
}

impl GgufValue {
    /// A list of some values.
    pub fn list<T>(items: impl IntoIterator<Item = T>, value: impl Fn(T) -> Self) -> Self {
        Self::List(items.into_iter().map(value).collect())
    }

    fn code(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
            Self::U64(_) => 10,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(value) => out.extend(value.to_le_bytes()),
            Self::I32(value) => out.extend(value.to_le_bytes()),
            Self::F32(value) => out.extend(value.to_le_bytes()),
            Self::Bool(value) => out.push(u8::from(*value)),
            Self::U64(value) => out.extend(value.to_le_bytes()),
            Self::Text(text) => write_text(text, out),
            Self::List(items) => {
                out.extend(
                    items.first().unwrap_or(&Self::Text(String::new())).code().to_le_bytes(),
                );
                write_count(items.len(), out);
                items.iter().for_each(|item| item.write(out));
            }
        }
    }
}

impl From<usize> for GgufValue {
    fn from(count: usize) -> Self {
        Self::U32(count as u32)
    }
}

impl From<f32> for GgufValue {
    fn from(number: f32) -> Self {
        Self::F32(number)
    }
}

impl From<&str> for GgufValue {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl GgufType {
    /// Itself if rows of this width can have it, and otherwise f16.
    pub(crate) fn for_rows_of(self, width: usize) -> Self {
        if self == Self::Q8 && !width.is_multiple_of(Q8_BLOCK) { Self::F16 } else { self }
    }

    /// The `general.file_type` of a model whose matrices have it.
    pub(crate) fn file_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q8 => 7,
            Self::Bf16 => 32,
        }
    }

    fn code(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q8 => 8,
            Self::Bf16 => 30,
        }
    }
}

impl GgufEntry<'_> {
    /// Without padding.
    pub fn bytes(&self) -> usize {
        let count: usize = self.shape.iter().product();
        match self.kind {
            GgufType::F32 => 4 * count,
            GgufType::F16 | GgufType::Bf16 => 2 * count,
            GgufType::Q8 => count / Q8_BLOCK * (size_of::<f16>() + Q8_BLOCK),
        }
    }
}

/// All that comes before the first tensor.
pub(crate) fn header(metadata: &GgufMetadata, tensors: &[GgufEntry]) -> Vec<u8> {
    let mut out = b"GGUF".to_vec();
    out.extend(3u32.to_le_bytes());
    write_count(tensors.len(), &mut out);
    write_count(metadata.len(), &mut out);
    for (key, value) in metadata {
        write_text(key, &mut out);
        out.extend(value.code().to_le_bytes());
        value.write(&mut out);
    }
    let mut offset = 0;
    for tensor in tensors {
        write_text(tensor.name, &mut out);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|size| write_count(*size, &mut out));
        out.extend(tensor.kind.code().to_le_bytes());
        write_count(offset, &mut out);
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    out
}

/// Appends whole blocks: each has an f16 scale, and then a signed byte for each value.
pub(crate) fn encode_q8(values: &[f32], out: &mut Vec<u8>) {
    for block in values.as_chunks::<Q8_BLOCK>().0 {
        let peak = block.iter().fold(0f32, |peak, value| peak.max(value.abs()));
        let scale = f16::from_f32(peak / 127.0);
        let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
        out.extend(scale.to_le_bytes());
        let code = |value: f32| (value * inverse + 0.5f32.copysign(value)).clamp(-127.0, 127.0);
        out.extend(block.map(|value| code(value) as i8 as u8));
    }
}

fn write_count(count: usize, out: &mut Vec<u8>) {
    out.extend((count as u64).to_le_bytes());
}

fn write_text(text: &str, out: &mut Vec<u8>) {
    write_count(text.len(), out);
    out.extend(text.as_bytes());
}
