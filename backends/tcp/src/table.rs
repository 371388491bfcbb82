//! A map from ids, for a few entries or for thousands. It adds far less code than a `BTreeMap` for each value type.

pub(crate) struct Table<T>(Vec<(u64, T)>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    #[inline]
    fn position(&self, id: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |entry| entry.0)
    }

    #[inline]
    pub fn get(&mut self, id: u64) -> Option<&mut T> {
        self.position(id).ok().map(|index| &mut self.0[index].1)
    }

    /// `id` must be new.
    pub fn insert(&mut self, id: u64, value: T) -> &mut T {
        let (Ok(index) | Err(index)) = self.position(id);
        &mut self.0.insert_mut(index, (id, value)).1
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.position(id).ok().map(|index| self.0.remove(index).1)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.0.iter_mut().map(|(id, value)| (*id, value))
    }

    /// The ids of the entries that pass `test`, in ascending order.
    pub fn select(&self, test: &dyn Fn(&T) -> bool) -> Vec<u64> {
        self.0.iter().filter(|entry| test(&entry.1)).map(|entry| entry.0).collect()
    }
}
