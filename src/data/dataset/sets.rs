//! Disjoint sets of indices: union-find.

pub(crate) struct Sets {
    parents: Vec<usize>,
}

impl Sets {
    pub fn new(count: usize) -> Self {
        Self { parents: (0..count).collect() }
    }

    /// The lowest member of the set.
    pub fn root(&mut self, mut member: usize) -> usize {
        while self.parents[member] != member {
            self.parents[member] = self.parents[self.parents[member]];
            member = self.parents[member];
        }
        member
    }

    pub fn join(&mut self, one: usize, other: usize) {
        let (one, other) = (self.root(one), self.root(other));
        self.parents[one.max(other)] = one.min(other);
    }

    /// Joins the members that have equal keys.
    pub fn join_by<K: Eq + std::hash::Hash>(&mut self, key: impl Fn(usize) -> Option<K>) {
        let mut first = std::collections::HashMap::new();
        for member in 0..self.parents.len() {
            if let Some(key) = key(member) {
                self.join(member, *first.entry(key).or_insert(member));
            }
        }
    }

    /// The root of each member.
    pub fn roots(&mut self) -> Vec<usize> {
        (0..self.parents.len()).map(|member| self.root(member)).collect()
    }

    /// Each set's members in rising order, and the sets in the order of their roots.
    pub fn members(&mut self) -> Vec<Vec<usize>> {
        let mut sets = vec![Vec::new(); self.parents.len()];
        (0..sets.len()).for_each(|member| sets[self.root(member)].push(member));
        sets.retain(|set| !set.is_empty());
        sets
    }
}
