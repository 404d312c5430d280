//! Views of rectangles in memory.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use crate::format::BLOCK;
use crate::matmul::{packed_bytes, panel_length};
use crate::simd::prefetch;
use crate::{Float, Format};

/// The floats in a cache line.
pub(crate) const LINE: usize = 16;
/// How many stored rows ahead to prefetch.
pub(crate) const PREFETCH_ROWS: usize = 8;

/// A matrix to read.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    bytes: &'a [u8],
    pub(crate) format: Format,
    /// Bytes from one stored row to the next.
    stride: usize,
    /// The first stored row and column that the view shows, and how many of each.
    origin: [usize; 2],
    extent: [usize; 2],
    pub(crate) is_transposed: bool,
    pub(crate) rounding: Float,
    pub(crate) allows_bf16_dot: bool,
    /// Whether the bytes are [panels](crate::pack), and not rows. The stride is then that of the panels.
    pub(crate) is_packed: bool,
}

impl<'a> Matrix<'a> {
    /// Rows that lie end to end.
    pub fn new(bytes: &'a [u8], format: impl Into<Format>, [rows, columns]: [usize; 2]) -> Self {
        let format = format.into();
        let (unit_columns, unit_bytes) = format.unit();
        let stride = columns.div_ceil(unit_columns) * unit_bytes;
        assert_eq!(Some(bytes.len()), rows.checked_mul(stride), "the bytes of {rows} by {columns} in {format:?}");
        let extent = [rows, columns];
        Self {
            bytes,
            format,
            stride,
            origin: [0, 0],
            extent,
            is_transposed: false,
            rounding: Float::F32,
            allows_bf16_dot: false,
            is_packed: false,
        }
    }

    /// What [`pack`](crate::pack) made of a matrix of this shape. It can only be a matmul's right operand.
    pub fn packed(bytes: &'a [u8], shape: [usize; 2]) -> Self {
        assert_eq!(bytes.len(), packed_bytes(shape), "the bytes of {shape:?} in panels");
        let stride = panel_length(shape[0]) * size_of::<f32>();
        Self {
            bytes,
            stride,
            extent: shape,
            is_packed: true,
            allows_bf16_dot: true,
            ..Self::new(&[], Float::Bf16, [0, 0])
        }
    }

    /// As [`Self::new`], for 32-bit floats.
    pub fn of(values: &'a [f32], shape: [usize; 2]) -> Self {
        Self::new(bytemuck::cast_slice(values), Float::F32, shape)
    }

    /// `[rows, columns]`.
    pub fn shape(&self) -> [usize; 2] {
        if self.is_transposed { [self.extent[1], self.extent[0]] } else { self.extent }
    }

    /// With rows and columns exchanged. Only a matmul takes such a view.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// A view that reads as if the matrix had first been converted to this type.
    #[must_use]
    pub fn rounded(self, float: Float) -> Self {
        Self { rounding: if self.format == float.into() { Float::F32 } else { float }, ..self }
    }

    /// Lets a matmul use the processor's [bf16 instruction](crate::has_bf16_dot), if both operands read as bf16.
    #[must_use]
    pub fn allowing_bf16_dot(self, allows_bf16_dot: bool) -> Self {
        Self { allows_bf16_dot, ..self }
    }

    /// A rectangle within the matrix.
    #[must_use]
    pub fn part(mut self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let ranges = if self.is_transposed { [columns, rows] } else { [rows, columns] };
        for (axis, range) in ranges.into_iter().enumerate() {
            assert!(range.start <= range.end && range.end <= self.extent[axis], "{range:?} of {}", self.extent[axis]);
            self.origin[axis] += range.start;
            self.extent[axis] = range.len();
        }
        self
    }

    /// The stored rows end to end, in 32 bits.
    pub fn to_floats(&self) -> Cow<'a, [f32]> {
        let [rows, columns] = self.extent;
        match self.in_place() {
            Some((values, stride)) if stride == columns => Cow::Borrowed(&values[..rows * columns]),
            _ => {
                let mut values = Vec::new();
                let mut scratch = Vec::new();
                for row in 0..rows {
                    values.extend_from_slice(self.row(row, &mut scratch));
                }
                Cow::Owned(values)
            }
        }
    }

    /// The rows and columns as they are stored.
    pub(crate) fn extent(&self) -> [usize; 2] {
        self.extent
    }

    /// The bytes from one stored row to the next.
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    pub(crate) fn reads_as_bf16(&self) -> bool {
        self.rounding == Float::Bf16 || (self.format == Float::Bf16.into() && self.rounding == Float::F32)
    }

    /// The columns that come before the view's in the first of [`Self::stored_row`]'s blocks.
    #[inline(always)]
    pub(crate) fn leading_columns(&self) -> usize {
        if matches!(self.format, Format::Float(_)) { 0 } else { self.origin[1] % BLOCK }
    }

    #[inline(always)]
    fn span(&self, row: usize) -> Range<usize> {
        let first = self.origin[1];
        let end = self.origin[1] + self.extent[1];
        let bytes = self.format.unit().1;
        let units =
            if matches!(self.format, Format::Float(_)) { first..end } else { first / BLOCK..end.div_ceil(BLOCK) };
        let start = (self.origin[0] + row) * self.stride;
        start + units.start * bytes..start + units.end * bytes
    }

    #[inline(always)]
    pub(crate) fn stored_row(&self, row: usize) -> &'a [u8] {
        &self.bytes[self.span(row)]
    }

    /// The processor does not foresee short stretches of rows that lie far apart.
    #[inline(always)]
    pub(crate) fn prefetch_row(&self, row: usize) {
        if row < self.extent[0] {
            for at in self.span(row).step_by(64) {
                prefetch(self.bytes.as_ptr().wrapping_add(at));
            }
        }
    }

    /// The floats from the view's first on, and the stride of the stored rows, if they need no conversion.
    #[inline(always)]
    pub(crate) fn in_place(&self) -> Option<(&'a [f32], usize)> {
        if !matches!((self.format, self.rounding), (Format::Float(Float::F32), Float::F32)) {
            return None;
        }
        Some((bytemuck::try_cast_slice(self.bytes.get(self.span(0).start..)?).ok()?, self.stride / 4))
    }

    /// As [`Self::in_place`], for bf16 rows that are whole words.
    #[inline(always)]
    pub(crate) fn bf16_pairs_in_place(&self) -> Option<(&'a [f32], usize)> {
        if self.format != Float::Bf16.into() || !self.extent[1].is_multiple_of(2) || !self.stride.is_multiple_of(4) {
            return None;
        }
        Some((bytemuck::try_cast_slice(self.bytes.get(self.span(0).start..)?).ok()?, self.stride / 4))
    }

    /// A packed matrix's words from the view's first on, and the stride of the panels, which have this many columns.
    #[inline(always)]
    pub(crate) fn panels(&self, panel_columns: usize) -> (&'a [f32], usize) {
        let [row, column] = self.origin;
        assert!(!self.is_transposed && row.is_multiple_of(2) && column.is_multiple_of(panel_columns));
        let words: &[f32] = bytemuck::cast_slice(self.bytes);
        let panel_length = self.stride / size_of::<f32>();
        (&words[column / panel_columns * panel_length + row / 2 * panel_columns..], panel_length)
    }

    /// A stored row in 32 bits, converted into `scratch` if need be.
    #[inline(always)]
    pub(crate) fn row<'b>(&self, row: usize, scratch: &'b mut Vec<f32>) -> &'b [f32]
    where
        'a: 'b,
    {
        match self.in_place() {
            Some((values, stride)) => &values[row * stride..][..self.extent[1]],
            None => self.converted_row(row, scratch),
        }
    }

    fn converted_row<'b>(&self, row: usize, scratch: &'b mut Vec<f32>) -> &'b [f32] {
        let columns = self.leading_columns()..self.leading_columns() + self.extent[1];
        let values = aligned_scratch(scratch, columns.end.next_multiple_of(BLOCK));
        self.convert_row(row, values);
        &values[columns]
    }

    /// `values` has room for whole blocks, and the row begins after its [leading columns](Self::leading_columns).
    pub(crate) fn convert_row(&self, row: usize, values: &mut [f32]) {
        self.format.upcast(self.stored_row(row), values);
        self.rounding.round(values);
    }
}

/// Space for this many floats, whatever it held, from the start of a cache line.
#[inline(always)]
pub(crate) fn aligned_scratch(scratch: &mut Vec<f32>, length: usize) -> &mut [f32] {
    if scratch.len() < length + LINE {
        scratch.resize(length + LINE, 0.0);
    }
    let start = scratch.as_ptr().addr().wrapping_neg() / 4 % LINE;
    &mut scratch[start..start + length]
}

/// A matrix to write. Its parts can go to different threads, though their rows interleave.
#[derive(Debug)]
pub struct MatrixMut<'a> {
    start: *mut u8,
    pub(crate) float: Float,
    stride: usize,
    shape: [usize; 2],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it is the only way to its elements, as a `&mut [u8]` is.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// Rows that lie end to end, at an address that suits their type.
    pub fn new(bytes: &'a mut [u8], float: Float, shape: [usize; 2]) -> Self {
        let stride = shape[1].saturating_mul(float.bytes());
        assert_eq!(Some(bytes.len()), shape[0].checked_mul(stride), "the bytes of {shape:?} in {float:?}");
        assert!(bytes.as_ptr().addr().is_multiple_of(float.bytes()), "the alignment of an output");
        Self { start: bytes.as_mut_ptr(), float, stride, shape, borrow: PhantomData }
    }

    /// As [`Self::new`], for 32-bit floats.
    pub fn of(values: &'a mut [f32], shape: [usize; 2]) -> Self {
        Self::new(bytemuck::cast_slice_mut(values), Float::F32, shape)
    }

    /// `[rows, columns]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Splits off the first rows, or all that are left.
    pub(crate) fn take_rows(&mut self, count: usize) -> Self {
        self.take(0, count, self.stride)
    }

    /// Splits off the first columns, or all that are left.
    pub(crate) fn take_columns(&mut self, count: usize) -> Self {
        self.take(1, count, self.float.bytes())
    }

    /// Cuts all the rows into bands of these heights, and each band into so many parts of equal width.
    pub(crate) fn into_grid(mut self, heights: impl Iterator<Item = usize>, parts_per_band: usize) -> Vec<Self> {
        let width = self.shape[1] / parts_per_band;
        let mut parts = Vec::new();
        for height in heights {
            assert!(height <= self.shape[0], "the bands lie within the matrix");
            let mut band = self.take_rows(height);
            parts.extend((0..parts_per_band).map(|_| band.take_columns(width)));
        }
        assert_eq!(self.shape[0], 0, "the bands have every row");
        parts
    }

    /// The rows end to end. They must be 32-bit floats, with no other columns between them.
    pub fn into_floats(mut self) -> &'a mut [f32] {
        let (start, stride) = self.floats();
        assert_eq!(stride, self.shape[1]);
        // SAFETY: whole rows lie end to end within the borrowed bytes, and this part was the only way to them.
        unsafe { std::slice::from_raw_parts_mut(start, self.shape[0] * stride) }
    }

    /// The same matrix, to read. There must be no other columns between its rows.
    pub(crate) fn into_matrix(self) -> Matrix<'a> {
        assert_eq!(self.stride, self.shape[1] * self.float.bytes());
        // SAFETY: as in `into_floats`.
        let bytes = unsafe { std::slice::from_raw_parts(self.start, self.shape[0] * self.stride) };
        Matrix::new(bytes, self.float, self.shape)
    }

    /// The same matrix, for a callee that would use this one up.
    pub(crate) fn reborrow(&mut self) -> MatrixMut<'_> {
        Self { ..*self }
    }

    fn take(&mut self, axis: usize, count: usize, step: usize) -> Self {
        let mut taken = Self { ..*self };
        taken.shape[axis] = count.min(self.shape[axis]);
        self.shape[axis] -= taken.shape[axis];
        self.start = self.start.wrapping_add(taken.shape[axis] * step);
        taken
    }

    /// The first float, and the floats from one row to the next.
    #[inline(always)]
    #[allow(clippy::cast_ptr_alignment, reason = "`new` checked it")]
    pub(crate) fn floats(&mut self) -> (*mut f32, usize) {
        assert!(self.float == Float::F32);
        (self.start.cast(), self.stride / 4)
    }

    #[inline(always)]
    fn stored_row(&mut self, row: usize) -> &mut [u8] {
        assert!(row < self.shape[0]);
        // SAFETY: the row lies within the borrowed bytes, and no other part has these columns of it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.shape[1] * self.float.bytes()) }
    }

    /// Where to compute a row in 32 bits: in place, or in `scratch` until [`Self::finish_row`].
    #[inline(always)]
    pub(crate) fn begin_row<'b>(&'b mut self, row: usize, scratch: &'b mut Vec<f32>) -> &'b mut [f32] {
        if self.float == Float::F32 {
            bytemuck::cast_slice_mut(self.stored_row(row))
        } else {
            aligned_scratch(scratch, self.shape[1])
        }
    }

    /// As [`Self::begin_row`], with the row's present values.
    #[inline(always)]
    pub(crate) fn resume_row<'b>(&'b mut self, row: usize, scratch: &'b mut Vec<f32>) -> &'b mut [f32] {
        if self.float != Float::F32 {
            self.get_row(row, aligned_scratch(scratch, self.shape[1].next_multiple_of(BLOCK)));
        }
        self.begin_row(row, scratch)
    }

    #[inline(always)]
    pub(crate) fn finish_row(&mut self, row: usize, scratch: &mut Vec<f32>) {
        if self.float != Float::F32 {
            self.set_row(row, aligned_scratch(scratch, self.shape[1]));
        }
    }

    /// As [`Matrix::prefetch_row`].
    #[inline(always)]
    pub(crate) fn prefetch_row(&self, row: usize) {
        if row < self.shape[0] {
            for at in (0..self.shape[1] * self.float.bytes()).step_by(64) {
                prefetch(self.start.wrapping_add(row * self.stride + at));
            }
        }
    }

    /// `values` has room for whole blocks.
    pub(crate) fn get_row(&mut self, row: usize, values: &mut [f32]) {
        Format::from(self.float).upcast(self.stored_row(row), values);
    }

    pub(crate) fn set_row(&mut self, row: usize, values: &[f32]) {
        self.float.downcast(values, self.stored_row(row));
    }

    /// Fills the matrix from rows that lie end to end.
    pub(crate) fn set(&mut self, values: &[f32]) {
        for (row, values) in values.chunks_exact(self.shape[1].max(1)).enumerate() {
            self.set_row(row, values);
        }
    }
}
