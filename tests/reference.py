"""The one reference: Generic Adam in float64 NumPy, written from the mathematics alone."""

import numpy as np


class Sparse:
    """Rows of a gradient. Indices may repeat."""

    def __init__(self, indices, values):
        self.indices, self.values = np.asarray(indices, "int64"), np.asarray(values)


def at(setting, t):
    return setting(t) if callable(setting) else setting


class Reference:
    """Takes the optimizer's arguments, with schedules as functions of t = 1, 2, …

    `factors`, `decays` and `constraints` have an entry for each weight.
    """

    def __init__(self, weights, factors=None, decays=None, constraints=None, **options):
        self.x = [np.array(w, "float64") for w in weights]
        defaults = dict(learning_rate=1e-3, beta_1=0.9, beta_2=0.999, epsilon=1e-8)
        self.o = defaults | dict(bias_correction=True, ema_momentum=0.99) | options
        n = len(self.x)
        self.factors, self.decays = factors or [1] * n, decays or [True] * n
        self.constraints = constraints or [None] * n
        self.m, self.u = ([np.zeros_like(x) for x in self.x] for _ in range(2))
        self.v = [np.full_like(x, self.o.get("initial_accumulator_value", 0)) for x in self.x]
        self.products = np.ones((n, 2))
        self.average = [x.copy() for x in self.x]
        self.t, self.skipped, self.window = 0, 0, []

    def apply(self, gradients):
        self.window.append(gradients)
        calls = self.o.get("gradient_accumulation_steps") or 1
        if len(self.window) < calls:
            return
        mean, touched = {}, {}
        for i, x in enumerate(self.x):
            for g in (call[i] for call in self.window if call[i] is not None):
                total = mean.setdefault(i, np.zeros_like(x))
                rows = touched.setdefault(i, np.zeros(x.shape, bool))
                if isinstance(g, Sparse):
                    np.add.at(total, g.indices, g.values.astype("float64"))
                    rows[g.indices if self.o.get("lazy") else ...] = True
                else:
                    total += np.asarray(g, "float64")
                    rows[...] = True
        self.window = []
        mean = {i: g / calls / (self.o.get("loss_scale_factor") or 1) for i, g in mean.items()}
        if self.o.get("skip_nonfinite") and not all(np.isfinite(g).all() for g in mean.values()):
            self.skipped += 1
            return
        self.t += 1
        for i, g in self._clip(mean).items():
            self._step(i, g, touched[i])
        if self.o.get("use_ema"):
            keep = self.o["ema_momentum"] if self.t > 1 else 0
            self.average = [keep * a + (1 - keep) * x for a, x in zip(self.average, self.x)]
            if self.t % (self.o.get("ema_overwrite_frequency") or np.inf) == 0:
                self.x = [a.copy() for a in self.average]

    def _clip(self, gradients):
        norms = {i: np.sqrt(np.sum(g * g)) for i, g in gradients.items()}
        if bound := self.o.get("clipvalue"):
            return {i: np.clip(g, -bound, bound) for i, g in gradients.items()}
        if bound := self.o.get("clipnorm"):
            return {i: g * bound / max(norms[i], bound) for i, g in gradients.items()}
        if bound := self.o.get("global_clipnorm"):
            norm = np.sqrt(sum(n * n for n in norms.values()))
            return {i: g * bound / max(norm, bound) for i, g in gradients.items()}
        return gradients

    def _step(self, i, g, rows):
        names = ("learning_rate", "beta_1", "beta_2", "weight_decay")
        alpha, beta, theta, decay = (at(self.o.get(name) or 0, self.t) for name in names)
        alpha = alpha * self.factors[i]
        g = -g if self.o.get("maximize") else g
        self.m[i] = np.where(rows, beta * self.m[i] + (1 - beta) * g, self.m[i])
        self.v[i] = np.where(rows, theta * self.v[i] + (1 - theta) * g * g, self.v[i])
        peak = np.maximum(self.u[i], self.v[i]) if self.o.get("amsgrad") else self.v[i]
        self.u[i] = np.where(rows, peak, self.u[i])
        self.products[i] *= (beta, theta)
        first, second = 1 - self.products[i] if self.o["bias_correction"] else (1, 1)
        below = np.sqrt(self.u[i] / second) + self.o["epsilon"]
        above = self.m[i] / first
        if self.o.get("nesterov"):
            ahead = at(self.o["beta_1"], self.t + 1)
            first_ahead = 1 - ahead * self.products[i][0] if self.o["bias_correction"] else 1
            above = ahead * self.m[i] / first_ahead + (1 - beta) * g / first
        step = np.where(below == 0, 0, above / np.where(below == 0, 1, below))
        moved = self.x[i] * (1 - alpha * decay * self.decays[i]) - alpha * step
        self.x[i] = np.where(rows, moved, self.x[i])
        if self.constraints[i]:
            self.x[i] = self.constraints[i](self.x[i])
