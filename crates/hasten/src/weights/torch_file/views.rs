//! From a pickled tensor to its place in the file, checked against its storage.

use std::collections::HashMap;
use std::ops::Range;

use super::objects::{Heap, Object};
use crate::weights::stored::StoredTensor;

const MAX_DIMENSIONS: usize = 16;
/// A view with a stride of zero can be far larger than its storage. Real ones are short lists of positions.
const MAX_REPEATED_BYTES: usize = 16 << 20;

pub(super) type Storages<'a> = HashMap<&'a str, Range<usize>>;

/// `None` if the arguments of `_rebuild_tensor_v2` are malformed, or reach beyond the storage.
pub(super) fn locate(arguments: &[Object], heap: &Heap, storages: &Storages) -> Option<StoredTensor> {
    // A seventh argument would say that the values are to be negated or conjugated.
    let &[Object::Storage(key, dtype), Object::Size(offset), shape, strides, _, _] = arguments else { return None };
    let shape = sizes(shape, heap)?;
    let strides = sizes(strides, heap)?;
    let storage = storages.get(key)?;
    if shape.len() != strides.len() {
        return None;
    }
    let element_size = dtype.bitsize() / 8;
    let length = shape.iter().try_fold(element_size, |bytes, &size| bytes.checked_mul(size.max(1)))?;
    if length > storage.len() + MAX_REPEATED_BYTES {
        return None;
    }
    if shape.contains(&0) {
        return Some(StoredTensor { dtype, shape, span: storage.start..storage.start, strides: None });
    }

    let mut last = offset;
    let mut row_major_stride = 1;
    let mut is_row_major = true;
    for (&size, &stride) in shape.iter().zip(&strides).rev() {
        last = last.checked_add((size - 1).checked_mul(stride)?)?;
        is_row_major &= size == 1 || stride == row_major_stride;
        row_major_stride *= size;
    }
    if last >= storage.len() / element_size {
        return None;
    }
    let span = storage.start + offset * element_size..storage.start + (last + 1) * element_size;
    Some(StoredTensor { dtype, shape, span, strides: if is_row_major { None } else { Some(strides) } })
}

fn sizes(tuple: Object, heap: &Heap) -> Option<Vec<usize>> {
    let items = tuple.items(heap).ok().filter(|items| items.len() <= MAX_DIMENSIONS)?;
    items.iter().map(|item| if let Object::Size(size) = item { Some(*size) } else { None }).collect()
}
