//! Where a tensor's elements are in its file.

use std::borrow::Cow;
use std::ops::Range;

use safetensors::Dtype;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct StoredTensor {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// From the first byte of the first element to the last byte of the last.
    pub(super) span: Range<usize>,
    /// The strides in elements. `None` if the tensor is contiguous.
    pub(super) strides: Option<Vec<usize>>,
}

impl StoredTensor {
    /// The elements in row-major order.
    pub(super) fn bytes<'a>(&self, file: &'a [u8]) -> Cow<'a, [u8]> {
        let span = &file[self.span.clone()];
        let Some(strides) = &self.strides else { return Cow::Borrowed(span) };
        let element_size = self.dtype.bitsize() / 8;
        let mut gathered = Vec::with_capacity(self.shape.iter().product::<usize>() * element_size);
        gather(span, &self.shape, strides, element_size, &mut gathered);
        Cow::Owned(gathered)
    }
}

fn gather(span: &[u8], shape: &[usize], strides: &[usize], element_size: usize, gathered: &mut Vec<u8>) {
    match (shape, strides) {
        ([length], [1]) => gathered.extend_from_slice(&span[..length * element_size]),
        ([length, shape @ ..], [stride, strides @ ..]) => {
            for index in 0..*length {
                gather(&span[index * stride * element_size..], shape, strides, element_size, gathered);
            }
        }
        _ => gathered.extend_from_slice(&span[..element_size]),
    }
}
