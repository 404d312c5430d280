//! From a pickled tensor to its place in the file, checked against its storage.

use std::collections::HashMap;
use std::ops::Range;

use super::objects::{Heap, Object};
use crate::weights::stored::Stored;

const MOST_DIMENSIONS: usize = 16;
/// A view with a stride of zero can be far larger than its storage. Real ones are short lists of positions.
const MOST_REPEATED_BYTES: usize = 16 << 20;

pub(super) type Storages<'a> = HashMap<&'a str, Range<usize>>;

/// `None` if the arguments of `_rebuild_tensor_v2` are malformed, or reach beyond the storage.
pub(super) fn locate(arguments: &[Object], heap: &Heap, storages: &Storages) -> Option<Stored> {
    // A seventh argument would say that the values are to be negated or conjugated.
    let &[Object::Storage(key, dtype), Object::Size(offset), shape, strides, _, _] = arguments else { return None };
    let (shape, strides, storage) = (sizes(shape, heap)?, sizes(strides, heap)?, storages.get(key)?);
    if shape.len() != strides.len() {
        return None;
    }
    let width = dtype.bitsize() / 8;
    let length = shape.iter().try_fold(width, |bytes, &size| bytes.checked_mul(size.max(1)))?;
    if length > storage.len() + MOST_REPEATED_BYTES {
        return None;
    }
    if shape.contains(&0) {
        return Some(Stored { dtype, shape, span: storage.start..storage.start, strides: None });
    }

    let (mut last, mut row_major_stride, mut is_row_major) = (offset, 1, true);
    for (&size, &stride) in shape.iter().zip(&strides).rev() {
        last = last.checked_add((size - 1).checked_mul(stride)?)?;
        is_row_major &= size == 1 || stride == row_major_stride;
        row_major_stride *= size;
    }
    (last < storage.len() / width).then(|| Stored {
        dtype,
        shape,
        span: storage.start + offset * width..storage.start + (last + 1) * width,
        strides: (!is_row_major).then_some(strides),
    })
}

fn sizes(tuple: Object, heap: &Heap) -> Option<Vec<usize>> {
    let items = tuple.items(heap).ok().filter(|items| items.len() <= MOST_DIMENSIONS)?;
    items.iter().map(|item| if let Object::Size(size) = item { Some(*size) } else { None }).collect()
}
