/* A large output is lent to Python where it lies, and its memory comes back for the next run when the array dies.
 * Passed to free(), it would go back to the system, and faulting it in again costs several times as much as filling
 * it. The GIL guards all of this. */
#define NO_IMPORT_ARRAY
#include "binding.h"

#include <stdlib.h>

struct kiln_lender {
    kiln_loan *returned;
    size_t room;    /* No more is kept than the last run lent. */
    size_t holders; /* The model, and each array: one may outlive it. */
};

static void free_loans(kiln_loan *loan) {
    for (kiln_loan *next; loan; loan = next) {
        next = loan->next;
        free(loan);
    }
}

static void let_go(kiln_lender *lender) {
    if (!--lender->holders) free(lender);
}

kiln_lender *kiln_lender_new(void) {
    kiln_lender *lender = calloc(1, sizeof *lender);
    if (lender) lender->holders = 1;
    return lender;
}

void kiln_lender_empty(kiln_lender *lender) {
    free_loans(lender->returned);
    lender->returned = NULL;
    lender->room = 0;
}

void kiln_lender_free(kiln_lender *lender) {
    kiln_lender_empty(lender);
    let_go(lender);
}

void kiln_offer_returns(kiln_lender *lender, kiln_context *context) {
    context->returned = lender->returned;
    lender->returned = NULL;
}

void kiln_drop_returns(kiln_lender *lender, kiln_context *context) {
    free_loans(context->returned);
    context->returned = NULL;
    lender->room = 0;
}

static void take_back(PyObject *capsule) {
    kiln_loan *loan = PyCapsule_GetPointer(capsule, NULL);
    kiln_lender *lender = PyCapsule_GetContext(capsule);
    if (loan->bytes <= lender->room) {
        lender->room -= loan->bytes;
        loan->next = lender->returned;
        lender->returned = loan;
    } else {
        free(loan);
    }
    let_go(lender);
}

PyObject *kiln_lend(kiln_lender *lender, kiln_context *context, kiln_word block) {
    kiln_loan *loan = kiln_detach(context, block);
    PyObject *capsule = PyCapsule_New(loan, NULL, take_back);
    if (!capsule) return free(loan), NULL;
    PyCapsule_SetContext(capsule, lender);
    lender->holders++;
    lender->room += loan->bytes;
    return capsule;
}
