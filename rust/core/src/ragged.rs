//! Lists of lists, stored in two flat columns (compressed sparse rows).

use std::ops::{Index, Range};

/// Row `i` is `values[offsets[i]..offsets[i + 1]]`.
///
/// ```
/// let mut rows = railsim_core::ragged::Ragged::default();
/// rows.push([4, 5]);
/// rows.push([]);
/// assert_eq!((rows.len(), &rows[0]), (2, &[4, 5][..]));
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Ragged<T> {
    values: Vec<T>,
    offsets: Vec<u32>,
}

impl<T> Default for Ragged<T> {
    fn default() -> Self {
        Self { values: Vec::new(), offsets: vec![0] }
    }
}

impl<T> Ragged<T> {
    /// Returns `None` unless the offsets ascend from zero to the number of values.
    pub fn new(values: Vec<T>, offsets: Vec<u32>) -> Option<Self> {
        let spans_values = offsets.first() == Some(&0)
            && offsets.last().is_some_and(|&end| end as usize == values.len());
        (spans_values && offsets.is_sorted()).then_some(Self { values, offsets })
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = T>) {
        self.values.extend(row);
        self.offsets.push(self.values.len() as u32);
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the range of a row in `values`, and in any column that is parallel to `values`.
    pub fn span(&self, row: usize) -> Range<usize> {
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[T]> {
        (0..self.len()).map(|row| &self[row])
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }

    pub fn values_mut(&mut self) -> &mut [T] {
        &mut self.values
    }

    pub fn offsets(&self) -> &[u32] {
        &self.offsets
    }
}

impl<T: Copy + Default> Ragged<T> {
    /// Sorts `(row, value)` pairs into rows, keeping their order within a row.
    pub fn grouped(rows: usize, pairs: impl Iterator<Item = (u32, T)> + Clone) -> Self {
        let mut offsets = vec![0; rows + 1];
        pairs.clone().for_each(|(row, _)| offsets[row as usize + 1] += 1);
        (0..rows).for_each(|row| offsets[row + 1] += offsets[row]);
        let mut next = offsets.clone();
        let mut values = vec![T::default(); offsets[rows] as usize];
        pairs.for_each(|(row, value)| {
            values[next[row as usize] as usize] = value;
            next[row as usize] += 1;
        });
        Self { values, offsets }
    }
}

impl<T> Index<usize> for Ragged<T> {
    type Output = [T];

    fn index(&self, row: usize) -> &[T] {
        &self.values[self.span(row)]
    }
}
