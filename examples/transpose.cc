// Transposes a distributed 3-D array twice over a 2-D mesh, as a parallel FFT does: from pencils
// along x to pencils along y within each row of ranks, and on to pencils along z within each
// column. Try: mpirun -n 6 transpose

#include <cohort/mpi.h>

#include <array>
#include <cstdint>
#include <iostream>
#include <vector>

namespace {

// A rank's block of the array: `count` cells from `first` on, along x, y and z.
struct Block {
  std::array<int, 3> first, count;

  // Keeps one of `parts` equal parts along a dimension.
  Block Part(int dimension, int part, int parts) const {
    Block block = *this;
    block.count[dimension] /= parts;
    block.first[dimension] += part * block.count[dimension];
    return block;
  }
};

using Cell = std::array<int, 3>;

std::vector<Cell> CellsOf(const Block& block) {
  std::vector<Cell> cells;
  const auto [nx, ny, nz] = block.count;
  cells.reserve(size_t{1} * nx * ny * nz);
  for (int i = 0; i < nx * ny * nz; ++i) {
    cells.push_back(
        {block.first[0] + i % nx, block.first[1] + i / nx % ny, block.first[2] + i / nx / ny});
  }
  return cells;
}

struct Pencil {
  Block block;
  std::vector<int64_t> values = std::vector<int64_t>(CellsOf(block).size());

  int64_t& At(const Cell& cell) {
    const auto& [first, count] = block;
    return values[((cell[2] - first[2]) * count[1] + cell[1] - first[1]) * count[0] + cell[0] -
                  first[0]];
  }
};

// Each member splits dimension `from`, which it has whole, and gets all of dimension `to`.
absl::Status Transpose(const cohort::Group& group, int from, int to, Pencil& pencil) {
  Pencil next = [&] {
    Block block = pencil.block.Part(from, group.rank(), group.size());
    block.first[to] = 0;
    block.count[to] *= group.size();
    return Pencil{block};
  }();
  std::vector<int64_t> out, in(pencil.values.size());
  for (int peer = 0; peer < group.size(); ++peer) {
    for (const Cell& cell : CellsOf(pencil.block.Part(from, peer, group.size()))) {
      out.push_back(pencil.At(cell));
    }
  }
  absl::Status status =
      group.AllToAll(out.data(), in.data(), in.size() / group.size(), cohort::kInt64);
  status.Update(group.Synchronize());
  auto value = in.begin();
  for (int peer = 0; peer < group.size(); ++peer) {
    for (const Cell& cell : CellsOf(next.block.Part(to, peer, group.size())))
      next.At(cell) = *value++;
  }
  pencil = next;
  return status;
}

int64_t ValueOf(const Cell& cell) { return (cell[2] * int64_t{1000} + cell[1]) * 1000 + cell[0]; }

absl::Status Run() {
  // The array is in host memory. With device memory and a stream, the same calls run on NCCL.
  const auto made = cohort::Registry::Create(cohort::MpiBootstrap(MPI_COMM_WORLD),
                                             {.backend = cohort::Backend::kHost});
  if (!made.ok()) return made.status();
  cohort::Registry& registry = **made;
  const int ranks = registry.info().size;
  absl::Status status =
      registry.Initialize({.mesh = {{"row", ranks % 2 == 0 ? 2 : 1}, {"col", -1}}});
  if (!status.ok()) return status;

  // The ranks of one row differ in their column, so they are the group along "col".
  const cohort::Group my_row = *registry.Find("col");
  const cohort::Group my_column = *registry.Find("row");
  const Block whole = {{0, 0, 0}, {2 * ranks, 2 * ranks, 2 * ranks}};
  Pencil pencil = {
      whole.Part(1, my_row.rank(), my_row.size()).Part(2, my_column.rank(), my_column.size())};
  for (const Cell& cell : CellsOf(pencil.block)) pencil.At(cell) = ValueOf(cell);

  status = Transpose(my_row, 0, 1, pencil);
  status.Update(Transpose(my_column, 1, 2, pencil));
  for (const Cell& cell : CellsOf(pencil.block)) {
    if (pencil.At(cell) != ValueOf(cell)) status.Update(absl::InternalError("a cell is wrong"));
  }
  if (status.ok() && registry.info().rank == 0) {
    const auto [nx, ny, nz] = pencil.block.count;
    std::cout << "on the mesh " << registry.mesh()->ToString() << ", each rank ends with " << nx
              << " x " << ny << " x " << nz << " cells\n";
  }
  const cohort::Report report = registry.Destroy();
  if (!report.clean()) status.Update(absl::InternalError(report.ToString()));
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}
