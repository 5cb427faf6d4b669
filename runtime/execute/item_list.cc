#include "runtime/execute/item_list.h"

#include <algorithm>

namespace onnxopt {

struct ItemList::Branch {
  using Tree = std::shared_ptr<const Branch>;
  using Item = std::shared_ptr<const Datum>;

  Tree left;
  Item item;
  Tree right;
  int64_t size;
  int height;

  static int64_t SizeOf(const Tree& tree) { return tree != nullptr ? tree->size : 0; }
  static int HeightOf(const Tree& tree) { return tree != nullptr ? tree->height : 0; }

  static Tree Make(const Tree& before, const Item& middle, const Tree& after) {
    return std::make_shared<const Branch>(Branch{before, middle, after,
                                                 SizeOf(before) + 1 + SizeOf(after),
                                                 1 + std::max(HeightOf(before), HeightOf(after))});
  }

  // For sides whose heights differ by two at most.
  static Tree Balance(const Tree& before, const Item& middle, const Tree& after) {
    if (HeightOf(before) > HeightOf(after) + 1) {
      const Tree& inner = before->right;
      if (HeightOf(before->left) >= HeightOf(inner)) {
        return Make(before->left, before->item, Make(inner, middle, after));
      }
      return Make(Make(before->left, before->item, inner->left), inner->item,
                  Make(inner->right, middle, after));
    }
    if (HeightOf(after) > HeightOf(before) + 1) {
      const Tree& inner = after->left;
      if (HeightOf(after->right) >= HeightOf(inner)) {
        return Make(Make(before, middle, inner), after->item, after->right);
      }
      return Make(Make(before, middle, inner->left), inner->item,
                  Make(inner->right, after->item, after->right));
    }
    return Make(before, middle, after);
  }

  static Tree Build(absl::Span<Datum> items) {
    if (items.empty()) return nullptr;
    const size_t half = items.size() / 2;
    return Make(Build(items.first(half)), std::make_shared<const Datum>(std::move(items[half])),
                Build(items.subspan(half + 1)));
  }

  static const Item& Find(const Tree& tree, int64_t position) {
    const int64_t own = SizeOf(tree->left);
    if (position == own) return tree->item;
    return position < own ? Find(tree->left, position) : Find(tree->right, position - own - 1);
  }

  static Tree Insert(const Tree& tree, int64_t position, const Item& added) {
    if (tree == nullptr) return Make(nullptr, added, nullptr);
    const int64_t own = SizeOf(tree->left);
    return position <= own
               ? Balance(Insert(tree->left, position, added), tree->item, tree->right)
               : Balance(tree->left, tree->item, Insert(tree->right, position - own - 1, added));
  }

  static Tree Erase(const Tree& tree, int64_t position) {
    const int64_t own = SizeOf(tree->left);
    if (position < own) return Balance(Erase(tree->left, position), tree->item, tree->right);
    if (position > own) {
      return Balance(tree->left, tree->item, Erase(tree->right, position - own - 1));
    }
    if (tree->right == nullptr) return tree->left;
    return Balance(tree->left, Find(tree->right, 0), Erase(tree->right, 0));
  }

  static void Append(const Tree& tree, std::vector<Datum>& items) {
    if (tree == nullptr) return;
    Append(tree->left, items);
    items.push_back(*tree->item);
    Append(tree->right, items);
  }
};

ItemList::ItemList(std::vector<Datum> items) : root_(Branch::Build(absl::MakeSpan(items))) {}

int64_t ItemList::size() const { return Branch::SizeOf(root_); }

const Datum& ItemList::operator[](int64_t position) const { return *Branch::Find(root_, position); }

ItemList ItemList::Inserted(int64_t position, Datum item) const {
  ItemList changed;
  changed.root_ = Branch::Insert(root_, position, std::make_shared<const Datum>(std::move(item)));
  return changed;
}

ItemList ItemList::Erased(int64_t position) const {
  ItemList changed;
  changed.root_ = Branch::Erase(root_, position);
  return changed;
}

void ItemList::AppendTo(std::vector<Datum>& items) const {
  items.reserve(items.size() + size());
  Branch::Append(root_, items);
}

}  // namespace onnxopt
