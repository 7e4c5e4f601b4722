#include "ops/compat/autograd.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

#include <mutex>

namespace torchops::ops {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::variable_list;

variable_list apply_formula(BackwardFormula formula, const at::Tensor& grad, const Saved& saved) {
  return grad.defined() ? formula(grad, saved) : variable_list(saved.needs_gradient.size());
}

class FormulaNode : public torch::autograd::TraceableFunction {
 public:
  FormulaNode(const char* name, BackwardFormula formula) : name_(name), formula_(formula) {}

  void save(const at::Tensor& tensor, bool is_result) {
    tensors_.push_back(
        {torch::autograd::SavedVariable(tensor, is_result, is_result && tensor.is_view()),
         is_result});
  }

  void save_numbers(c10::SymIntArrayRef numbers) {
    numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (SavedTensor& tensor : tensors_) tensor.variable.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(name());
    for (const SavedTensor& tensor : tensors_) args.collect(tensor.variable, tensor.is_result);
    args.collect(numbers_);
  }

  // Compiled autograd swaps the saved values for proxies, then traces the formula as a function
  // of them.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    for (SavedTensor& tensor : tensors_) swap.before(tensor.variable);
    swap.before(numbers_);
    variable_list results = trace(grads, unpack(), swap.get_py_compiler());
    for (SavedTensor& tensor : tensors_) swap.after(tensor.variable);
    swap.after(numbers_);
    return results;
  }

 protected:
  variable_list apply(variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    return apply_formula(formula_, grads[0], unpack());
  }

 private:
  struct SavedTensor {
    torch::autograd::SavedVariable variable;
    bool is_result;
  };

  Saved unpack() {
    Saved saved{.tensors = {}, .numbers = numbers_, .needs_gradient = {}};
    for (const SavedTensor& tensor : tensors_) {
      saved.tensors.push_back(tensor.variable.unpack(getptr()));
    }
    for (size_t i = 0; i < num_outputs(); ++i) {
      saved.needs_gradient.push_back(task_should_compute_output(i));
    }
    return saved;
  }

  variable_list trace(const variable_list& grads, const Saved& saved, PyObject* compiler) const {
    compiled::PackedArgs packed;
    packed.pack(saved.tensors);
    packed.pack(saved.numbers);
    packed.pack(saved.needs_gradient);
    const auto function = [formula = formula_](const variable_list& inputs,
                                               const std::vector<c10::IValue>& arguments) {
      compiled::PackedArgs traced(arguments);
      return apply_formula(formula, inputs[0],
                           {traced.unpack<variable_list>(), traced.unpack<decltype(numbers_)>(),
                            traced.unpack<std::vector<bool>>()});
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound =
        python->bind_function(compiler, name(), function,
                              {compiled::IValuePacker<variable_list>::packed_type(),
                               compiled::IValuePacker<decltype(numbers_)>::packed_type(),
                               compiled::IValuePacker<std::vector<bool>>::packed_type()},
                              /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    return python->call_function(
        compiler, "apply_functional", bound, grads, packed.vec(),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
  }

  const char* name_;
  BackwardFormula formula_;
  std::vector<SavedTensor> tensors_;
  std::vector<c10::SymInt> numbers_;
};

}  // namespace

void History::start(const char* name, BackwardFormula formula, torch::autograd::edge_list inputs) {
  node_ = make_autograd_node<FormulaNode>(name, formula);
  node_->set_next_edges(std::move(inputs));
}

void History::attach(const at::Tensor& result) {
  torch::autograd::set_history(result, node_);
  attached_ = node_;
}

void History::rebase(const at::Tensor& self) {
  torch::autograd::rebase_history(self, node_);
  attached_ = self.is_view() ? self._base().grad_fn() : node_;
}

void History::save(const at::Tensor& tensor) {
  static_cast<FormulaNode&>(*node_).save(tensor, /*is_result=*/false);
}

void History::save_result(const at::Tensor& result) {
  static_cast<FormulaNode&>(*node_).save(result, /*is_result=*/true);
}

void History::save_numbers(c10::SymIntArrayRef numbers) {
  static_cast<FormulaNode&>(*node_).save_numbers(numbers);
}

at::Tensor tangent(const at::Tensor& tensor) {
  const at::Tensor& value = tensor._fw_grad(/*level=*/0);
  return value.defined() ? value : at::zeros_like(tensor);
}

void update_tangent(const at::Tensor& self, const at::Tensor& value) {
  // Views of `self` share its tangent, so an existing one is overwritten.
  const at::Tensor& existing = self._fw_grad(/*level=*/0);
  self._set_fw_grad(existing.defined() ? existing.copy_(value) : value, /*level=*/0,
                    /*is_inplace_op=*/true);
}

}  // namespace torchops::ops
