//! A sorted map, for a few entries or for thousands. It adds far less code than a `BTreeMap` for each value type.

pub struct Table<T, Id = u64>(Vec<(Id, T)>);

impl<T, Id> Default for Table<T, Id> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T, Id: Copy + Ord> Table<T, Id> {
    #[inline(never)]
    fn position(&self, id: Id) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |entry| entry.0)
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        self.position(id).ok().map(|index| &self.0[index].1)
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.position(id).ok().map(|index| &mut self.0[index].1)
    }

    /// The last entry whose id is at most `id`.
    pub fn at_or_before(&self, id: Id) -> Option<&(Id, T)> {
        self.0[..self.0.partition_point(|entry| entry.0 <= id)].last()
    }

    /// `id` must be new.
    pub fn insert(&mut self, id: Id, value: T) -> &mut T {
        let (Ok(index) | Err(index)) = self.position(id);
        &mut self.0.insert_mut(index, (id, value)).1
    }

    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.position(id).ok().map(|index| self.0.remove(index).1)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        self.0.iter_mut().map(|(id, value)| (*id, value))
    }

    /// The ids of the entries that pass `test`, in ascending order.
    pub fn select(&self, test: &dyn Fn(&T) -> bool) -> Vec<Id> {
        self.0.iter().filter(|entry| test(&entry.1)).map(|entry| entry.0).collect()
    }
}

#[test]
fn entries_are_found_whatever_the_order_of_insertion() {
    let mut table = Table::default();
    for (id, value) in [(5, 'b'), (9, 'c'), (2, 'a')] {
        table.insert(id, value);
    }
    assert_eq!([table.get(2), table.get(3)], [Some(&'a'), None]);
    assert_eq!([1, 5, 8].map(|id| table.at_or_before(id)), [None, Some(&(5, 'b')), Some(&(5, 'b'))]);
    assert_eq!([table.remove(5), table.remove(5)], [Some('b'), None]);
    assert_eq!(table.select(&|_| true), [2, 9]);
}
