//! Where a tensor's elements are in its file.

use std::borrow::Cow;
use std::ops::Range;

use safetensors::Dtype;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// From the first byte of the first element to the last byte of the last.
    pub(super) span: Range<usize>,
    /// In elements, unless they lie in row-major order without gaps.
    pub(super) strides: Option<Vec<usize>>,
}

impl Stored {
    /// The elements in row-major order.
    pub(super) fn bytes<'a>(&self, file: &'a [u8]) -> Cow<'a, [u8]> {
        let span = &file[self.span.clone()];
        let Some(strides) = &self.strides else { return Cow::Borrowed(span) };
        let width = self.dtype.bitsize() / 8;
        let mut gathered = Vec::with_capacity(self.shape.iter().product::<usize>() * width);
        gather(span, &self.shape, strides, width, &mut gathered);
        Cow::Owned(gathered)
    }
}

fn gather(span: &[u8], shape: &[usize], strides: &[usize], width: usize, gathered: &mut Vec<u8>) {
    match (shape, strides) {
        ([length], [1]) => gathered.extend_from_slice(&span[..length * width]),
        ([length, shape @ ..], [stride, strides @ ..]) => {
            (0..*length).for_each(|index| gather(&span[index * stride * width..], shape, strides, width, gathered));
        }
        _ => gathered.extend_from_slice(&span[..width]),
    }
}
