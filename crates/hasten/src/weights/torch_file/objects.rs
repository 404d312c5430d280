//! The few things that a pickle of weights may hold. Nothing here runs code that a file names.

use safetensors::Dtype;

use super::{ParseError, Parsed};

const STORAGE_TYPES: [(&str, Dtype); 10] = [
    ("FloatStorage", Dtype::F32),
    ("HalfStorage", Dtype::F16),
    ("BFloat16Storage", Dtype::BF16),
    ("DoubleStorage", Dtype::F64),
    ("LongStorage", Dtype::I64),
    ("IntStorage", Dtype::I32),
    ("ShortStorage", Dtype::I16),
    ("CharStorage", Dtype::I8),
    ("ByteStorage", Dtype::U8),
    ("BoolStorage", Dtype::BOOL),
];
/// A pickle can repeat a text for two bytes, so its length must not decide how long reading takes.
const LONGEST_TEXT: usize = 1024;

/// A container is an index into [`Heap`], so sharing, cycles and deep nesting cost nothing.
#[derive(Clone, Copy)]
pub(super) enum Object<'a> {
    None,
    Size(usize),
    Text(&'a str),
    /// A value that no tensor depends on, such as a float.
    Other,
    /// A tuple or a list.
    Sequence(usize),
    /// Keys and values by turns.
    Dictionary(usize),
    Function(Function),
    StorageType(Dtype),
    Storage(&'a str, Dtype),
    /// The arguments of `_rebuild_tensor_v2`.
    Tensor(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Function {
    OrderedDict,
    RebuildTensor,
    RebuildParameter,
}

pub(super) type Heap<'a> = Vec<Vec<Object<'a>>>;

impl<'a> Object<'a> {
    pub(super) fn text(bytes: &'a [u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) if text.len() <= LONGEST_TEXT => Self::Text(text),
            _ => Self::Other,
        }
    }

    /// From two's complement, lowest byte first.
    pub(super) fn integer(bytes: &[u8]) -> Self {
        if bytes.len() > size_of::<usize>() || bytes.last().is_some_and(|&last| last >= 0x80) {
            return Self::Other;
        }
        Self::Size(bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// The allow-list.
    pub(super) fn global(module: Self, name: Self) -> Parsed<Self> {
        let (Self::Text(module), Self::Text(name)) = (module, name) else {
            return Err("its pickle names a function illegibly".into());
        };
        if module == "torch"
            && let Some(&(_, dtype)) = STORAGE_TYPES.iter().find(|(known, _)| *known == name)
        {
            return Ok(Self::StorageType(dtype));
        }
        let function = match (module, name) {
            ("collections", "OrderedDict") => Function::OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2") => Function::RebuildTensor,
            ("torch._utils", "_rebuild_parameter") => Function::RebuildParameter,
            _ => return Err(ParseError::Global(format!("{module}.{name}"))),
        };
        Ok(Self::Function(function))
    }

    pub(super) fn items<'h>(self, heap: &'h Heap<'a>) -> Parsed<&'h [Self]> {
        match self {
            Self::Sequence(index) => Ok(&heap[index]),
            _ => Err("its pickle lacks a list where one belongs".into()),
        }
    }
}
