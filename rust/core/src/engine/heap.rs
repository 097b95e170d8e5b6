//! A min-heap whose items can be found again, to be removed or given a new key.

/// The number of children of a node. Four entries fill one cache line.
const ARITY: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct HeapEntry {
    pub key: f64,
    pub item: u32,
}

/// The position of each item is kept in a column that the caller passes in, so that many heaps can
/// share one column.
#[derive(Clone, Debug, Default)]
pub struct Heap {
    entries: Vec<HeapEntry>,
}

impl Heap {
    pub fn entries(&self) -> &[HeapEntry] {
        &self.entries
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn least(&self) -> Option<HeapEntry> {
        self.entries.first().copied()
    }

    pub fn push(&mut self, entry: HeapEntry, positions: &mut [u32]) {
        self.entries.push(entry);
        self.sift_up(self.entries.len() - 1, entry, positions);
    }

    /// Removes an item, and returns the key that it had.
    pub fn remove(&mut self, item: u32, positions: &mut [u32]) -> f64 {
        let position = positions[item as usize] as usize;
        let removed = self.entries.swap_remove(position);
        if let Some(&filler) = self.entries.get(position) {
            self.replace(position, removed.key, filler, positions);
        }
        removed.key
    }

    /// Gives an item that is in the heap a new key.
    pub fn update(&mut self, entry: HeapEntry, positions: &mut [u32]) {
        let position = positions[entry.item as usize] as usize;
        self.replace(position, self.entries[position].key, entry, positions);
    }

    /// Subtracts the same amount from every key.
    pub fn lower_all(&mut self, amount: f64) {
        self.entries.iter_mut().for_each(|entry| entry.key -= amount);
    }

    fn replace(&mut self, position: usize, old_key: f64, entry: HeapEntry, positions: &mut [u32]) {
        if entry.key < old_key {
            self.sift_up(position, entry, positions);
        } else {
            self.sift_down(position, entry, positions);
        }
    }

    fn sift_up(&mut self, mut position: usize, entry: HeapEntry, positions: &mut [u32]) {
        while position > 0 && entry.key < self.entries[(position - 1) / ARITY].key {
            let parent = (position - 1) / ARITY;
            self.put(position, self.entries[parent], positions);
            position = parent;
        }
        self.put(position, entry, positions);
    }

    fn sift_down(&mut self, mut position: usize, entry: HeapEntry, positions: &mut [u32]) {
        loop {
            let first = position * ARITY + 1;
            let mut least = position;
            let mut key = entry.key;
            for child in first..self.entries.len().min(first + ARITY) {
                if self.entries[child].key < key {
                    least = child;
                    key = self.entries[child].key;
                }
            }
            if least == position {
                return self.put(position, entry, positions);
            }
            self.put(position, self.entries[least], positions);
            position = least;
        }
    }

    fn put(&mut self, position: usize, entry: HeapEntry, positions: &mut [u32]) {
        self.entries[position] = entry;
        positions[entry.item as usize] = position as u32;
    }
}
