//! The two ends of a flow and the two directions of a search, with a container for each pair.

use std::ops::{Index, IndexMut};

use crate::fabric::NodeId;

/// One end of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlowEnd {
    Sender,
    Receiver,
}

impl FlowEnd {
    pub const BOTH: [Self; 2] = [Self::Sender, Self::Receiver];

    pub fn other(self) -> Self {
        match self {
            Self::Sender => Self::Receiver,
            Self::Receiver => Self::Sender,
        }
    }

    /// For a segment inside the domain at this end of a flow: returns the GPU that owns the
    /// traffic, and then the GPU that only lends its NIC.
    pub fn owner_and_relay(self, from: NodeId, to: NodeId) -> (NodeId, NodeId) {
        match self {
            Self::Sender => (from, to),
            Self::Receiver => (to, from),
        }
    }
}

/// A value for each end of a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PerEnd<T> {
    pub sender: T,
    pub receiver: T,
}

impl<T> PerEnd<T> {
    pub fn from_fn(mut value: impl FnMut(FlowEnd) -> T) -> Self {
        Self { sender: value(FlowEnd::Sender), receiver: value(FlowEnd::Receiver) }
    }
}

impl<T> Index<FlowEnd> for PerEnd<T> {
    type Output = T;

    fn index(&self, end: FlowEnd) -> &T {
        match end {
            FlowEnd::Sender => &self.sender,
            FlowEnd::Receiver => &self.receiver,
        }
    }
}

impl<T> IndexMut<FlowEnd> for PerEnd<T> {
    fn index_mut(&mut self, end: FlowEnd) -> &mut T {
        match end {
            FlowEnd::Sender => &mut self.sender,
            FlowEnd::Receiver => &mut self.receiver,
        }
    }
}

/// Whether a search follows links the way that data flows, or against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Forward, Self::Backward];

    pub fn opposite(self) -> Self {
        match self {
            Self::Forward => Self::Backward,
            Self::Backward => Self::Forward,
        }
    }
}

/// A value for each direction.
#[derive(Clone, Copy, Default)]
pub struct PerDirection<T> {
    pub forward: T,
    pub backward: T,
}

impl<T> PerDirection<T> {
    pub fn from_fn(mut value: impl FnMut(Direction) -> T) -> Self {
        Self { forward: value(Direction::Forward), backward: value(Direction::Backward) }
    }
}

impl<T> Index<Direction> for PerDirection<T> {
    type Output = T;

    fn index(&self, direction: Direction) -> &T {
        match direction {
            Direction::Forward => &self.forward,
            Direction::Backward => &self.backward,
        }
    }
}

impl<T> IndexMut<Direction> for PerDirection<T> {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Forward => &mut self.forward,
            Direction::Backward => &mut self.backward,
        }
    }
}
