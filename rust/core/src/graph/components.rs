//! Connected components, by union-find.

use crate::fabric::NodeId;

/// Returns, for each node, the lowest node that the edges connect it to.
///
/// ```
/// assert_eq!(railsim_core::graph::components(4, [(3, 1), (0, 2)]), [0, 1, 0, 1]);
/// ```
pub fn components(nodes: usize, edges: impl IntoIterator<Item = (NodeId, NodeId)>) -> Vec<NodeId> {
    fn root(parent: &mut [NodeId], mut node: NodeId) -> NodeId {
        while parent[node as usize] != node {
            parent[node as usize] = parent[parent[node as usize] as usize];
            node = parent[node as usize];
        }
        node
    }
    let mut parent: Vec<NodeId> = (0..nodes as NodeId).collect();
    for (a, b) in edges {
        let a = root(&mut parent, a);
        let b = root(&mut parent, b);
        parent[a.max(b) as usize] = a.min(b);
    }
    (0..nodes as NodeId).map(|node| root(&mut parent, node)).collect()
}
