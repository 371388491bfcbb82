//! A map for keys that are often looked up, and seldom added.

pub struct SortedMap<T>(Vec<(u64, T)>);

impl<T> Default for SortedMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> SortedMap<T> {
    fn position(&self, key: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&key, |&(known, _)| known)
    }

    pub fn get(&mut self, key: u64) -> Option<&mut T> {
        self.position(key).ok().map(|index| &mut self.0[index].1)
    }

    pub fn get_or_insert_with(&mut self, key: u64, new: impl FnOnce() -> T) -> &mut T {
        let index = self.position(key).unwrap_or_else(|index| {
            self.0.insert(index, (key, new()));
            index
        });
        &mut self.0[index].1
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        self.position(key).ok().map(|index| self.0.remove(index).1)
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, value)| value)
    }
}
